name: multi_krum
_target_: fedrun.stages.krum.MultiKrum
_settings_:
  faulty: krum
  mixing: krum
