# @package _global_
defaults:
  - stackoverflow
  - _self_

data: {name: synthetic_tags, clients: 342477}
