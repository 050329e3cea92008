# @package _global_
# FL-NTK's experiment: the same training set spread over more and more clients.
defaults:
  - override /data: cifar10

client: {epochs: 1}
eval: {train: true}
