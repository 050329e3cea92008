name: none
_target_: fedrun.Stage
