# @package _global_
data: {name: arrays}
client: {lr: 0.05}
