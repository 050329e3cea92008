# @package _global_
algo:
  name: heterofl
  _target_: fedrun.algorithms.heterofl.HeteroFL
  _traits_: {printed_name: HeteroFL}
  _settings_:
    rates: {default: [1.0, 0.5], doc: "The shares of each hidden layer's channels, which the clients take in turn."}
    rolling: {default: false, doc: "Move the channels on by one in each round, as FedRolex does."}
server: {optimizer: sgd, lr: 1.0, momentum: 0.0, weighting: uniform}
