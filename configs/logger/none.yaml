name: none
_target_: fedrun.Logger
