name: two_layer
width: 4096
