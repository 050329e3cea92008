# @package _global_
# CIFAR-100 in TensorFlow Federated's 500 clients.
defaults:
  - cifar100
  - _self_

data:
  name: fed_cifar100
  _target_: fedrun.data.readers.tff.fed_cifar100
  _traits_: {printed_name: Federated CIFAR-100}
  _settings_:
    augment: cifar10
    min_client_size: arrays
    max_client_size: arrays
partition: {name: auto}
