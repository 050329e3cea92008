# @package _global_
data: {name: custom}
client: {lr: 0.05}
