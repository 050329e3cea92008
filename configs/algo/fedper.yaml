name: fedper
_target_: fedrun.algorithms.fedper.FedPer
_traits_: {printed_name: FedPer}
