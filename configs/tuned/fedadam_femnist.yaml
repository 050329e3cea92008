# @package _global_
# Tuned in google-research/federated, for one epoch of plain client SGD.
client: {lr: 0.0316, momentum: 0.0, epochs: 1}
server: {lr: 0.00316, epsilon: 1.0e-4, beta2: 0.999, bias_correction: true}
