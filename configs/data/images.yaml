# @package _global_
data:
  name: images
  _target_: fedrun.data.readers.images.images
  _settings_:
    image_size:
      default: null
      type: int
      above: 0
      condition: false
      group_wide: true
      doc: Resize images to a square of this side. With `model=pretrained` it applies to any images.
    file: {default: null, type: str, doc: The column of image names in a labels file.}
    mask:
      default: null
      type: str
      implies_task: segmentation
      doc: The name of each image's mask, such as `{stem}_mask.tif` or `../masks/{stem}.png`.
    label: table
    client: table
    decimal: table
    missing: table
    missing_values: table
    header: table
    columns: table
    sheet: table
    encoding: table
    verbatim: table
    positive: arrays
    max_tags: table
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
model: {name: cnn}
client: {lr: "${adaptable:0.05}"}
