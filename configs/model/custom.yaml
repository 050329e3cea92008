name: custom
_traits_: {reads_token_ids: true}
_settings_:
  ends_in:
    default: auto
    choices: [auto, logits, softmax, sigmoid]
    doc: What your classifier's outputs are. Probabilities are turned back into logits.
  weights:
    default: null
    group_wide: true
    for_any_part: true
    doc: For any model, a `state_dict` or safetensors file to start from.
