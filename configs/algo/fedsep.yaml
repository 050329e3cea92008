# @package _global_
algo:
  name: fedsep
  _target_: fedrun.algorithms.fedsep.FedSEP
  _traits_: {printed_name: FedSEP}
  precision: "${adaptable:0.05}"
  _settings_:
    burn_in_rounds: fedpa
    precision: fedep
server: {weighting: uniform}
