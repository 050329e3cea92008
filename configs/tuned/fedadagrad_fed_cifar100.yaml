defaults:
  - fedadagrad_cifar100
