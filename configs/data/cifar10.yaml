# @package _global_
data:
  name: cifar10
  _target_: fedrun.data.readers.cifar.cifar10
  _traits_: {printed_name: CIFAR-10}
  _settings_:
    augment:
      default: true
      condition: false
      group_wide: true
      doc: Randomly crop and flip the training images.
model: {name: resnet56}
cohort: all
client: {lr: 0.02, momentum: 0.9, weight_decay: 1.0e-4, epochs: 3, batch_size: 64}
server: {weighting: uniform}
