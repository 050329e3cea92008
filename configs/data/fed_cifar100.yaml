# @package _global_
defaults:
  - cifar100
  - _self_

data: {name: fed_cifar100}
partition: {name: auto}
