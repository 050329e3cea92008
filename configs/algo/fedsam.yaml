name: fedsam
_target_: fedrun.algorithms.fedsam.FedSAM
_traits_: {printed_name: FedSAM}
_settings_:
  radius: {default: 0.05, at_least: 0, doc: The distance ρ uphill at which the gradient is taken.}
