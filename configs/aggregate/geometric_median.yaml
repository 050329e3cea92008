name: geometric_median
_target_: fedrun.stages.geometric_median.GeometricMedian
_traits_: {printed_name: geometric median}
_settings_:
  faulty: krum
  mixing: krum
