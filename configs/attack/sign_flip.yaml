name: sign_flip
_target_: fedrun.stages.sign_flip.SignFlip
_traits_: {printed_name: sign flip}
_settings_:
  share: label_flip
  scale: {default: 1.0, at_least: 0, doc: Faulty clients send their true update times minus this.}
