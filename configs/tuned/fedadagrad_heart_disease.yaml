# @package _global_
client: {lr: 0.003162}
server: {lr: 0.316228, epsilon: 1.0e-8}
