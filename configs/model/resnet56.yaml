name: resnet56
