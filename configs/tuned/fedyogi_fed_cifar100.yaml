# @package _global_
defaults:
  - fedyogi_cifar100
