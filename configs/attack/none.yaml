# All clients are honest.
name: none
_target_: fedrun.Stage
