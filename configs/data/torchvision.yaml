# @package _global_
# One of torchvision's data sets of labelled images.
data:
  name: torchvision
  _target_: fedrun.data.readers.libraries.torchvision
  _settings_:
    source:
      default: null
      type: str
      doc: The data set's name in its library, such as `SVHN`, `EMNIST/letters` or `flwrlabs/femnist`.
    image_size: images
    positive: arrays
    task: arrays
    test_fraction: arrays
model: {name: cnn}
client: {lr: "${adaptable:0.05}"}
