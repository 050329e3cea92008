# TensorBoard alone.
name: none
_target_: fedrun.Logger
