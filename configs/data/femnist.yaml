# @package _global_
# Handwritten characters, with their writers as clients.
data:
  name: femnist
  _target_: fedrun.data.readers.tff.femnist
  _traits_: {printed_name: FEMNIST}
  _settings_:
    min_client_size: arrays
    max_client_size: arrays
model: {name: cnn}
rounds: 1500
cohort: 100
client: {lr: 0.02, momentum: 0.9}
server: {lr: 0.5, momentum: 0.9}
algo: {burn_in_rounds: 400}
