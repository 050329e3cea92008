# @package _global_
algo:
  name: qfedavg
  _target_: fedrun.algorithms.qfedavg.QFedAvg
  _traits_: {printed_name: q-FedAvg}
  _settings_:
    q: {default: 1.0, at_least: 0, at_most: 100, doc: How much more the clients with a high loss count; 0 is FedAvg.}
# The method chooses the server's step and the clients' weights itself, and assumes plain SGD.
client: {momentum: 0.0}
server: {optimizer: sgd, lr: 1.0, momentum: 0.0, weighting: uniform}
