name: ipm
_target_: fedrun.stages.ipm.IPM
_traits_: {printed_name: IPM}
_settings_:
  share: label_flip
  scale: {default: 2.0, at_least: 0, doc: Faulty clients send the honest mean times minus this.}
