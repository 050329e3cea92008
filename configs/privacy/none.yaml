# No clipping and no noise.
name: none
_target_: fedrun.Stage
