# @package _global_
data: {name: images}
model: {name: cnn}
client: {lr: 0.05}
