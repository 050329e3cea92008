# @package _global_
data: {name: table}
client: {lr: 0.05}
