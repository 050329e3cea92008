name: ipm
_target_: fedrun.stages.ipm.IPM
_settings_:
  share: label_flip
  scale: {default: 2.0, at_least: 0, doc: Times the opposite of the honest mean.}
