defaults:
  - fedavgm_cifar100
