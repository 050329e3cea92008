name: fedsam
_target_: fedrun.algorithms.fedsam.FedSAM
_settings_:
  radius: {default: 0.05, at_least: 0, doc: ρ; how far uphill the gradient is taken.}
