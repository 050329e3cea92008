# @package _global_
# scikit-learn's 1,797 handwritten digits, which need no download.
data:
  name: digits
  _target_: fedrun.data.readers.arrays.digits
  _traits_: {printed_name: Digits}
  _settings_:
    test_fraction: arrays
partition: {clients: 20}
client: {lr: 0.3}
