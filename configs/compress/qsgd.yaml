name: qsgd
_target_: fedrun.stages.qsgd.QSGD
_traits_: {printed_name: QSGD}
_settings_:
  bits: {default: 8, at_least: 2, at_most: 16, doc: "Bits for each entry, including its sign."}
  bucket:
    default: 512
    type: [int, "null"]
    above: 0
    doc: Number of entries that share a scale; `null` uses one scale for all.
  norm: {default: max, choices: [max, l2], doc: The norm by which a bucket is scaled.}
