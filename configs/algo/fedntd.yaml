name: fedntd
_target_: fedrun.algorithms.fedntd.FedNTD
_traits_: {printed_name: FedNTD}
_settings_:
  beta: {default: 1.0, at_least: 0, doc: Weight of the distillation term.}
  temperature: {default: 1.0, above: 0, doc: "The temperature τ, which divides the logits."}
