# @package _global_
# The setting of FL-NTK's convergence theorem, with its quantities logged.
defaults:
  - override /model: two_layer
  - override /partition: iid

data: {train_size: 100, unit_norm: true, binary: true, augment: false}
partition: {clients: 5}
rounds: 60
cohort: all
precision: fp64
client:
  lr: 0.1
  momentum: 0.0
  weight_decay: 0.0
  epochs: 5
  steps_per_epoch: null
  batch_size: full
  reduction: sum
server: {optimizer: sgd, lr: 1.0, momentum: 0.0, weighting: uniform}
ntk: {enabled: true}
