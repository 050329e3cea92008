# @package _global_
# Tuned in google-research/federated, for one epoch of plain client SGD.
client: {lr: 100.0, momentum: 0.0, epochs: 1}
server: {lr: 0.316, epsilon: 1.0e-5, beta2: 0.999, bias_correction: true}
