# @package _global_
# FedPA's CIFAR-100 benchmark. Add algo=fedavg for its baseline.
defaults:
  - override /data: fed_cifar100
  - override /model: resnet18_tff
  - override /algo: fedpa
