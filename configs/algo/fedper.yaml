name: fedper
_target_: fedrun.algorithms.fedper.FedPer
