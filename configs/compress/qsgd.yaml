name: qsgd
_target_: fedrun.stages.qsgd.QSGD
_settings_:
  bits: {default: 8, at_least: 2, at_most: 16, doc: "For each entry, with its sign."}
