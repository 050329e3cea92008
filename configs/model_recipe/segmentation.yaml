# @package _global_
defaults:
  - sequences
  - _self_

client: {lr: 0.001, batch_size: 8}
