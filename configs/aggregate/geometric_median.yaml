name: geometric_median
_target_: fedrun.stages.geometric_median.GeometricMedian
_settings_:
  faulty: krum
  mixing: krum
