# One linear layer that starts at zero.
name: lr
_target_: fedrun.models.small.linear
_traits_: {printed_name: linear, is_linear: true, trains_one_layer: true}
_settings_:
  bias: {default: true, group_wide: true, doc: Whether the layer has a bias.}
