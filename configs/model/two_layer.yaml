# FL-NTK's ReLU network with fixed output signs.
name: two_layer
_target_: fedrun.models.small.TwoLayer
_traits_: {trains_one_layer: true}
width: 4096
_settings_:
  width: mlp
  scale: {default: 1.0, above: 0, group_wide: true, doc: Standard deviation σ of the initial weights.}
