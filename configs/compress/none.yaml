# Whole updates are sent.
name: none
_target_: fedrun.Stage
