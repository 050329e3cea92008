# One linear layer that starts at zero.
name: lr
_target_: fedrun.models.small.linear
_settings_:
  bias: {default: true, doc: Whether there is a bias.}
