# @package _global_
algo:
  name: feddyn
  _target_: fedrun.algorithms.feddyn.FedDyn
  _traits_: {printed_name: FedDyn}
  alpha: "${adaptable:0.01}"
  _settings_:
    alpha: {default: 0.01, above: 0, doc: Weight of the dynamic regulariser.}
# The paper's server. Its state h already acts as momentum, and more makes it unstable.
server: {optimizer: sgd, lr: 1.0, momentum: 0.0}
