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
      default: auto
      type: bool
      choices: [auto]
      condition: false
      doc: With true, a memory-mapped or lazy `x_train` is read into memory too, which trains faster.
client: {lr: "${adaptable:0.05}"}
