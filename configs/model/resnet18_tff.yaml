name: resnet18_tff
_target_: fedrun.models.resnet_tff.resnet18_tff
_settings_:
  norm: resnet18
