name: fednova
_target_: fedrun.algorithms.fednova.FedNova
