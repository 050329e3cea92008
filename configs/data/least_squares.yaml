# @package _global_
# FedPA's quadratic clients, whose optimum is known.
data:
  name: least_squares
  _target_: fedrun.data.readers.generated.least_squares
  _traits_: {printed_name: Least squares, has_known_optimum: true}
  scale_targets: false
  _settings_:
    clients: {default: 2, above: 0, at_most: 1000000, group_wide: true, doc: Number of clients to generate.}
    rows: {default: 1000, above: 0, group_wide: true, doc: Rows for each client.}
    dimensions: {default: 2, at_least: 2, at_most: 10000, group_wide: true, doc: Number of features.}
    noise: {default: 10.0, at_least: 0, group_wide: true, doc: Standard deviation of the label noise.}
    min_client_size: arrays
    max_client_size: arrays
model: {bias: false}
rounds: 60
cohort: all
client: {lr: 0.2, batch_size: 4, epochs: 11, steps_per_epoch: 40}
server: {lr: 0.1}
algo: {burn_in_rounds: 0, shrinkage: 1.0}
