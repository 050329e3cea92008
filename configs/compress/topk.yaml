name: topk
_target_: fedrun.stages.topk.TopK
_traits_: {printed_name: top-k}
_settings_:
  fraction: {default: 0.01, above: 0, at_most: 1, doc: Share of the entries that are sent.}
  error_feedback: {default: true, doc: "Keep what is not sent, and add it to later updates."}
