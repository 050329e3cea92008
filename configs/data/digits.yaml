# @package _global_
data: {name: digits}
partition: {clients: 20}
client: {lr: 0.3}
