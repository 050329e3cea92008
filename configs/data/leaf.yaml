# @package _global_
data: {name: leaf}
client: {lr: 0.05}
