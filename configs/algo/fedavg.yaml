name: fedavg
_target_: fedrun.algorithms.fedavg.FedAvg
