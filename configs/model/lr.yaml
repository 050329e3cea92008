# One linear layer that starts at zero.
name: lr
_target_: fedrun.models.small.linear
_traits_: {is_linear: true, trains_one_layer: true}
_settings_:
  bias: {default: true, doc: Whether there is a bias.}
