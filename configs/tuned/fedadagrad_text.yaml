# @package _global_
defaults:
  - fedadagrad_stackoverflow
  - _self_
client: {lr: "${adaptable:100.0}"}
server: {lr: "${adaptable:10.0}"}
