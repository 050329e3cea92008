# @package _global_
data:
  name: images
  _target_: fedrun.data.readers.images.images
  _settings_:
    image_size: {default: null, type: int, above: 0, doc: Resize to this square.}
    test_fraction: arrays
model: {name: cnn}
client: {lr: 0.05}
