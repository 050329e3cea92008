# @package _global_
client: {lr: 0.01}
server: {lr: 0.01, momentum: 0.9, beta2: 0.999, epsilon: 1.0e-8}
