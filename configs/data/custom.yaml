# @package _global_
data:
  name: custom
  _traits_: {may_hold_token_ids: true}
  _settings_:
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
client: {lr: "${adaptable:0.05}"}
