# torchvision's ResNet-18, with GroupNorm.
name: resnet18
_target_: fedrun.models.resnet.ResNet18
_traits_: {printed_name: ResNet-18}
_settings_:
  norm:
    default: auto
    choices: [auto, group, batch]
    group_wide: true
    doc: The normalisation layers; `auto` is `batch` for `resnet56`, and otherwise `group`.
