name: label_flip
_target_: fedrun.stages.label_flip.LabelFlip
_traits_: {printed_name: label flip}
_settings_:
  share: {default: 0.2, at_least: 0, at_most: 1, doc: Share of all clients that are faulty.}
