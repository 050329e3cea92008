# @package _global_
defaults:
  - fedadagrad_cifar100
