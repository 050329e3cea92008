name: fedprox
_target_: fedrun.algorithms.fedprox.FedProx
_traits_: {printed_name: FedProx}
_settings_:
  mu: {default: 0.01, at_least: 0, group_wide: true, doc: Weight of the proximal term.}
