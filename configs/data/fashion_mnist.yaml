# @package _global_
data: {name: fashion_mnist}
model: {name: mlp}
partition: {clients: 100}
client: {lr: 0.05}
