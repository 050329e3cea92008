# The CIFAR ResNet, with BatchNorm.
name: resnet56
_target_: fedrun.models.resnet.CifarResNet
_settings_:
  norm: resnet18
  depth: {default: 56, at_least: 8, at_most: 1202, doc: "Number of layers, of the form 6n + 2."}
