# @package _global_
# HeteroFL's MNIST with its two smallest models: 1/8 and 1/16 of a first layer of 64 channels.
defaults:
  - override /data: mnist
  - override /model: custom
  - override /partition: iid
  - override /algo: heterofl

model: {_target_: published.heterofl_cnn, width: 8}
algo: {rates: [1.0, 0.5]}
rounds: 200
client:
  lr: 0.01
  momentum: 0.9
  weight_decay: 5.0e-4
  batch_size: 10
  clip_norm: 1.0
  schedule: step
  milestones: [100]
eval: {every: 10}
engine: {batch_clients: 10}
