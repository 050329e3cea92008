# @package _global_
defaults:
  - fedavgm_cifar100
