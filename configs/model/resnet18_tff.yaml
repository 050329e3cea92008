name: resnet18_tff
