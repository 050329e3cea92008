# @package _global_
defaults:
  - fedadam_stackoverflow
  - _self_
client: {lr: "${adaptable:100.0}"}
server: {lr: "${adaptable:0.316}"}
