# Two hidden ReLU layers.
name: mlp
_target_: fedrun.models.small.mlp
_traits_: {printed_name: MLP}
_settings_:
  width:
    default: 200
    above: 0
    group_wide: true
    doc: Neurons in each hidden layer; `two_layer` sets 4,096.
