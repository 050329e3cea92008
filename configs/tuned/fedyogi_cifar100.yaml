# @package _global_
# Tuned in google-research/federated, for one epoch of plain client SGD.
client: {lr: 0.0316, momentum: 0.0, epochs: 1}
server: {lr: 1.0, epsilon: 0.1, beta2: 0.999, bias_correction: true}
