# @package _global_
algo:
  name: perfedavg
  _target_: fedrun.algorithms.perfedavg.PerFedAvg
  _traits_: {printed_name: Per-FedAvg}
  alpha: "${adaptable:0.01}"
  _settings_:
    alpha: {default: 0.01, at_least: 0, doc: The size α of the step that personalises the model.}
