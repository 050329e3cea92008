# @package _global_
data:
  name: custom
  _traits_: {may_hold_token_ids: true, holds_any_targets: true}
  _settings_:
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
    read_whole:
      default: false
      condition: false
      doc: Read a memory-mapped or lazy `x_train` into memory at the start, which trains faster.
client: {lr: "${adaptable:0.05}"}
