# Two convolutions and two dense layers, with dropout.
name: cnn
_target_: fedrun.models.small.CNN
_traits_: {printed_name: CNN}
