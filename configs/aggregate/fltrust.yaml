# @package _global_
aggregate:
  name: fltrust
  _target_: fedrun.stages.fltrust.FLTrust
  _traits_: {printed_name: FLTrust}
  _settings_:
    faulty: krum
    mixing: krum
data: {server_fraction: 0.05}
