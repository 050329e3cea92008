name: noise
_target_: fedrun.stages.noise.Noise
_settings_:
  share: label_flip
  scale: {default: 1.0, at_least: 0, doc: Standard deviation of the noise that faulty clients send.}
