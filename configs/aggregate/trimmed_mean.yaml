name: trimmed_mean
_target_: fedrun.stages.trimmed_mean.TrimmedMean
_traits_: {printed_name: trimmed mean}
_settings_:
  faulty: krum
  mixing: krum
