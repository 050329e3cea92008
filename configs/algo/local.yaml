name: local
_target_: fedrun.algorithms.local.Local
