# @package _global_
# FedPA's whole CIFAR-100 protocol, for a linear head on a frozen ImageNet ResNet-18.
defaults:
  - override /data: cifar100
  - override /model: pretrained
  - override /partition: dirichlet

data: {augment: false, image_size: 64}
partition: {convention: symmetric}
model: {source: timm/resnet18.a1_in1k, tune: head}
client: {weight_decay: 0.0}
eval: {every: 10}
