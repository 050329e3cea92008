# @package _global_
# Rows are long, and each position has a logit for every token, so batches must be small.
defaults:
  - sequences
  - _self_

client: {lr: 0.001, batch_size: 4}
