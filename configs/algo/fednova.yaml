name: fednova
_target_: fedrun.algorithms.fednova.FedNova
_traits_: {printed_name: FedNova}
