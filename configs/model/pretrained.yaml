name: pretrained
_target_: fedrun.models.pretrained.pretrained
_settings_:
  source: {default: null, type: str, doc: A name on the Hugging Face hub or a folder; else a small model for this data.}
  tune: {default: auto, choices: [auto, head, lora, full], doc: "What trains; `auto` is `lora` for the next token, else `head`."}
  rank: {default: 8, above: 0, at_most: 4096, doc: LoRA's r.}
  alpha: {default: 16.0, above: 0, doc: LoRA's α.}
  freeze_a: {default: false, doc: "Trains only LoRA's B, whose mean is exact."}
