name: alie
_target_: fedrun.stages.alie.ALIE
_traits_: {printed_name: ALIE}
_settings_:
  share: label_flip
  scale:
    default: 1.5
    at_least: 0
    doc: Standard deviations by which faulty updates differ from the honest mean.
