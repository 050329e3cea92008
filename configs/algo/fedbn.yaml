name: fedbn
_target_: fedrun.algorithms.fedbn.FedBN
_traits_: {printed_name: FedBN}
