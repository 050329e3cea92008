# The weighted mean.
name: mean
_target_: fedrun.Stage
