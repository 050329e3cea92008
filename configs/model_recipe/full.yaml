# @package _global_
defaults:
  - sequences
  - _self_

client: {lr: 5.0e-5}
