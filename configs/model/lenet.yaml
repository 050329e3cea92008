# LeNet-5 with ReLU and max-pooling, as in NIID-Bench.
name: lenet
_target_: fedrun.models.small.LeNet
_traits_: {printed_name: LeNet}
