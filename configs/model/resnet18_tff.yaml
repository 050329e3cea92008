name: resnet18_tff
_target_: fedrun.models.resnet_tff.ResNet18TFF
_settings_:
  norm: resnet18
