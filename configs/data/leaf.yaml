# @package _global_
# LEAF's JSON files.
data:
  name: leaf
  _target_: fedrun.data.readers.leaf.leaf
  _traits_: {may_hold_token_ids: true}
  tokenizer: "${adaptable:bag}"
  _settings_:
    field:
      default: null
      type: int
      above: 0
      doc: If a row of `x` has several fields, the number of the one that holds the text, from 1.
    split: table
    test_path: table
    val_path: table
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
