# A U-Net for segmentation, with GroupNorm.
name: unet
_target_: fedrun.models.unet.UNet
_traits_: {printed_name: U-Net, recipe: segmentation}
_settings_:
  width: {default: 16, above: 0, doc: Channels at the full resolution.}
  depth: {default: 3, above: 0, at_most: 8, doc: How often the image is halved.}
