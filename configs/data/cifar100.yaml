# @package _global_
data:
  name: cifar100
  _target_: fedrun.data.readers.cifar.cifar100
  _traits_: {printed_name: CIFAR-100}
  _settings_:
    augment: cifar10
partition: {name: pachinko, clients: 500, alpha: 0.1}
model: {name: resnet18}
rounds: 1500
cohort: 20
client: {lr: 0.01, momentum: 0.9, weight_decay: 2.0e-4, epochs: 10, batch_size: 20}
server: {lr: 0.5, momentum: 0.9}
algo: {burn_in_rounds: 400}
