# @package _global_
defaults:
  - text
  - _self_

data: {name: stackoverflow, max_client_size: 1000}
eval: {max_examples: 10000}
