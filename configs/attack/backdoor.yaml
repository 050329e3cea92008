name: backdoor
_target_: fedrun.stages.backdoor.Backdoor
_settings_:
  share: label_flip
  target: {default: 0, at_least: 0, doc: The number of the class that stamped images are labelled with.}
  scale: {default: 1.0, at_least: 0, doc: Faulty clients send their update times this.}
