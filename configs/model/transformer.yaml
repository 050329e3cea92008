# A small causal transformer.
name: transformer
_target_: fedrun.models.sequences.transformer
_settings_:
  width: {default: 128, above: 0, doc: Of each position's state.}
  depth: lstm
