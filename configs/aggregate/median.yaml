name: median
_target_: fedrun.stages.median.Median
_settings_:
  faulty: krum
  mixing: krum
