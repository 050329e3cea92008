name: custom
_traits_: {reads_token_ids: true}
_settings_:
  ends_in:
    default: auto
    choices: [auto, logits, softmax, sigmoid]
    doc: What your classifier's outputs are. Probabilities are turned back into logits.
