name: fedavg
_target_: fedrun.algorithms.fedavg.FedAvg
_traits_: {printed_name: FedAvg, fedavg_rounds: all}
