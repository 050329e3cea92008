# @package _global_
data: {name: mnist}
model: {name: mlp}
partition: {clients: 100}
client: {lr: 0.05}
