name: moon
_target_: fedrun.algorithms.moon.Moon
_traits_: {printed_name: MOON}
_settings_:
  mu: {default: 1.0, at_least: 0, doc: Weight of the contrastive term.}
  temperature: {default: 0.5, above: 0, doc: "The temperature τ, which divides the cosine similarities."}
