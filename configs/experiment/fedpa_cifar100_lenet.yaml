# @package _global_
# CIFAR-100 from scratch at a size that reaches its plateau on a CPU. Add algo=fedavg for its baseline.
defaults:
  - override /data: cifar100
  - override /model: lenet
  - override /algo: fedpa

rounds: 700
cohort: 10
server: {lr: 0.1}
algo: {shrinkage: 0.1}
eval: {every: 20}
