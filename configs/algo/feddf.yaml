# @package _global_
algo:
  name: feddf
  _target_: fedrun.algorithms.feddf.FedDF
  _traits_: {printed_name: FedDF}
  _settings_:
    distill_epochs: {default: 1, above: 0, at_most: 1000000, doc: The server's epochs on its own rows in each round.}
    distill_lr: {default: 1.0e-3, above: 0, doc: The learning rate of the server's Adam.}
    distill_batch_size: {default: 128, above: 0, doc: The server's batch size.}
data: {server_fraction: 0.05}
server: {optimizer: sgd, lr: 1.0, momentum: 0.0}
