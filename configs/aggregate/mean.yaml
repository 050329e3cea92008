name: mean
_target_: fedrun.Stage
