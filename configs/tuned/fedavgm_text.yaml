# @package _global_
defaults:
  - fedavgm_stackoverflow
  - _self_
client: {lr: "${adaptable:100.0}"}
