# @package _global_
# LEAF's JSON files.
data:
  name: leaf
  _target_: fedrun.data.readers.arrays.leaf
  _traits_: {may_hold_token_ids: true}
  tokenizer: "${adaptable:bag}"
  _settings_:
    scale: arrays
    task: arrays
    positive: arrays
    shape: arrays
    padding: arrays
    tokenizer: text
    max_length: text
    max_words: text
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
client: {lr: "${adaptable:0.05}"}
