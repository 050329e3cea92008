name: qsgd
_target_: fedrun.stages.qsgd.QSGD
_settings_:
  bits: {default: 8, at_least: 2, at_most: 16, doc: "For each entry, with its sign."}
  bucket: {default: 512, type: [int, "null"], above: 0, doc: Entries that share a scale; `null` is all.}
  norm: {default: max, choices: [max, l2], doc: What a bucket is scaled by.}
