# The CIFAR ResNet, with BatchNorm.
name: resnet56
_target_: fedrun.models.resnet.resnet56
_settings_:
  norm: resnet18
