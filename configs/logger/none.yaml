# Metrics go only to TensorBoard.
name: none
_target_: fedrun.Logger
