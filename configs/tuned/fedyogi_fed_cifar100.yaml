defaults:
  - fedyogi_cifar100
