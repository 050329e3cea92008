defaults:
  - fedadam_cifar100
