name: fedlc
_target_: fedrun.algorithms.fedlc.FedLC
_traits_: {printed_name: FedLC}
_settings_:
  tau: {default: 1.0, at_least: 0, doc: The size τ of the shift of the logits.}
