# One of torchvision's classifiers or segmentation networks, with random weights.
name: torchvision
_target_: fedrun.models.torchvision.torchvision
_traits_: {is_from_library: true}
_settings_:
  source: {default: resnet18, doc: "The model's name in torchvision, such as `mobilenet_v3_small`."}
