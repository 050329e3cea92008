name: fedavg
_target_: fedrun.algorithms.fedavg.FedAvg
_traits_: {fedavg_rounds: all}
