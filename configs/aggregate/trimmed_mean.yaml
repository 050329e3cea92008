name: trimmed_mean
_target_: fedrun.stages.trimmed_mean.TrimmedMean
_settings_:
  faulty: krum
  mixing: krum
