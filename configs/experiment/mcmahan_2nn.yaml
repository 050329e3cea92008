# @package _global_
# The FedAvg paper's 2NN on MNIST, until it reaches 97%. Add partition=shards for its skewed clients.
defaults:
  - override /data: mnist
  - override /partition: iid

model: {width: 200}
rounds: 1500
client: {lr: 0.1, epochs: 1, batch_size: 10}
stop: {metric: test/accuracy, target: 0.97}
