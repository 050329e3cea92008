# @package _global_
# Opacus's MNIST example: DP-SGD on all the data, at a sampling rate of 240/60,000 = 0.004.
defaults:
  - override /data: mnist
  - override /model: custom
  - override /algo: centralized
  - override /privacy: dpsgd

model: {_target_: published.opacus_cnn}
rounds: 15
client: {lr: 0.25, batch_size: 240}
privacy: {noise: 1.3, clip: 1.5}
