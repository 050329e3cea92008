name: pretrained
_target_: fedrun.pretrained.model.pretrained
_traits_:
  hooks: fedrun.pretrained.hooks.PretrainedHooks
  reads_token_ids: true
  brings_tokenizer: true
  uses_settings: [data.image_size]
_settings_:
  source:
    default: null
    type: str
    condition: next_token
    doc: A folder, or NAME or NAME@REVISION on the Hugging Face hub; else a small model for this data.
  tune: {default: auto, choices: [auto, head, lora, full], doc: "What trains; `auto` is `lora` for the next token, else `head`."}
  pooling:
    default: auto
    choices: [auto, mean, cls, max, last, weighted_mean, mean_sqrt_len, classifier]
    doc: "Of a text's tokens; `auto` is the source's own, and `classifier` that of transformers' classifier."
  processor: {default: true, doc: "False takes only the sizes, mean and deviation from the source's image processor."}
  chat_markers: {default: false, doc: "Starts and ends each text as a chat model's messages are, not as documents."}
  rank: {default: 8, above: 0, at_most: 4096, doc: LoRA's r.}
  alpha: {default: 16.0, above: 0, doc: LoRA's α.}
  freeze_a: {default: false, doc: "Trains only LoRA's B, whose mean is exact."}
  lora_scale:
    default: null
    type: float
    above: 0
    doc: For labels, A and B are this times their parameters, and the head reads standardised inputs.
