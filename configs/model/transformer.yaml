# A small causal transformer.
name: transformer
_target_: fedrun.models.sequences.Transformer
_traits_: {reads_token_ids: true, needs_sequences: true}
_settings_:
  width: {default: 128, above: 0, doc: Size of each position's hidden state.}
  depth: lstm
