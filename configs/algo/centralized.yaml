# @package _global_
# Ordinary SGD on the pooled data, one epoch per round.
algo:
  name: centralized
  _target_: fedrun.algorithms.centralized.Centralized
  _traits_: {printed_name: Centralized}
client: {epochs: 1}
server: {optimizer: sgd, lr: 1.0, momentum: 0.0}
