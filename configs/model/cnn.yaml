name: cnn
_target_: fedrun.models.small.cnn
