name: fedbn
_target_: fedrun.algorithms.fedbn.FedBN
