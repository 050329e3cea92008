# @package _global_
defaults:
  - fedadam_cifar100
