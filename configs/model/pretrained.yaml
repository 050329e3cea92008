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
    doc: A folder, or NAME or NAME@REVISION on the Hugging Face hub; `null` picks a small model for the data.
  tune:
    default: auto
    choices: [auto, head, lora, full]
    doc: Which weights train; `auto` is `lora` for the next token, and otherwise `head`.
  pooling:
    default: auto
    choices: [auto, mean, cls, max, last, weighted_mean, mean_sqrt_len, classifier]
    doc: How a text's tokens are pooled; `auto` does as the source does, and `classifier` as transformers' classifier does.
  processor:
    default: true
    doc: Prepare images with the source's processor; false takes only its sizes, mean and standard deviation.
  chat_markers: {default: false, doc: "Start and end each text as a chat message, not as a document."}
  rank: {default: 8, above: 0, at_most: 4096, doc: The rank r of LoRA's matrices.}
  alpha: {default: 16.0, above: 0, doc: "LoRA's α, which scales BA by α/r."}
  freeze_a: {default: false, doc: "Train only LoRA's B, so that averaging the clients is exact."}
  lora_scale:
    default: null
    type: float
    above: 0
    doc: With labels, LoRA's A and B are this factor times the trained parameters, and the head reads standardised inputs.
