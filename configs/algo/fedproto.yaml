# @package _global_
algo:
  name: fedproto
  _target_: fedrun.algorithms.fedproto.FedProto
  _traits_: {printed_name: FedProto}
  _settings_:
    mu: {default: 1.0, at_least: 0, doc: Weight of the distance to the prototypes.}
server: {weighting: uniform}
