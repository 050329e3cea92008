# @package _global_
data:
  name: libsvm
  _target_: fedrun.data.readers.libsvm.libsvm
  _settings_:
    scale: arrays
    split: table
    test_path: table
    val_path: table
    max_tags: table
    task: arrays
    positive: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
client: {lr: "${adaptable:0.05}"}
