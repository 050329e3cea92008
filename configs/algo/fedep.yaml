# @package _global_
algo:
  name: fedep
  _target_: fedrun.algorithms.fedep.FedEP
  _traits_: {printed_name: FedEP}
  precision: "${adaptable:0.05}"
  _settings_:
    burn_in_rounds: fedpa
    precision:
      default: 0.05
      above: 0
      doc: The precision λ of each example. Unless you set it, it is halved until the smallest client is stable.
server: {weighting: uniform}
