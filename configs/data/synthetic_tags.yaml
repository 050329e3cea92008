# @package _global_
# Generated data in the shape of Stack Overflow.
defaults:
  - stackoverflow
  - _self_

data:
  name: synthetic_tags
  _target_: fedrun.data.readers.generated.synthetic_tags
  _traits_: {printed_name: Synthetic tags}
  clients: 342477
  _settings_:
    clients:
      default: 2
      above: 0
      at_most: 100000000
      doc: Number of clients to generate; the recipe sets 342,477.
    max_words: text
    max_tags: table
    min_client_size: arrays
    max_client_size: arrays
