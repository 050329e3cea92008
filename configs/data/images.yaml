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
    image: huggingface
    layout:
      default: null
      type: str
      doc: What each level of folders is, from the top, such as `client/class` or `class/group`. A level called `any` means nothing.
    client_pattern:
      default: null
      type: str
      doc: A regular expression that finds the client in an image's path. Its first bracket is the client, if it has one.
    group_pattern: {default: null, type: str, doc: "The same for the group, such as a patient."}
    mask:
      default: null
      type: str
      implies_task: segmentation
      doc: The name of each image's mask, such as `{stem}_mask.tif` or `../masks/{stem}.png`.
    label: table
    client: table
    group: table
    time: table
    split: table
    test_path: table
    val_path: table
    date_format: table
    decimal: table
    missing: table
    missing_values: table
    header: table
    columns: table
    separator: table
    row_end: table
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
