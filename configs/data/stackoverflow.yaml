# @package _global_
# The tags of Stack Overflow questions, with their authors as clients.
defaults:
  - text
  - _self_

data:
  name: stackoverflow
  _target_: fedrun.data.readers.tff.stackoverflow
  _traits_: {printed_name: Stack Overflow}
  tokenizer: bag
  max_client_size: 1000
  _settings_:
    max_words: text
    max_tags: table
    min_client_size: arrays
    max_client_size: arrays
eval: {max_examples: 10000}
# The paper's rates, which are not adapted here.
client: {lr: 50.0}
server: {lr: 5.0}
