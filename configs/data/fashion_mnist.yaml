# @package _global_
data:
  name: fashion_mnist
  _target_: fedrun.data.readers.mnist.mnist
  _traits_: {printed_name: Fashion-MNIST}
model: {name: mlp}
partition: {clients: 100}
client: {lr: 0.05}
