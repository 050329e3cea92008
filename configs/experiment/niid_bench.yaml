# @package _global_
# NIID-Bench's MNIST with its own rule for Dirichlet label skew.
defaults:
  - override /data: mnist
  - override /model: lenet

partition: {clients: 10, convention: per_class, capped: true, alpha: 0.5}
rounds: 50
cohort: all
client: {lr: 0.01, momentum: 0.9, weight_decay: 1.0e-5, epochs: 10, batch_size: 64}
