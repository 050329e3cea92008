# LEAF's and TensorFlow Federated's Shakespeare model.
name: lstm
_target_: fedrun.models.sequences.LSTM
_traits_: {printed_name: LSTM, reads_token_ids: true, needs_sequences: true}
_settings_:
  width: {default: 256, above: 0, doc: Size of each layer's hidden state.}
  depth: {default: 2, above: 0, at_most: 100, doc: Number of layers.}
  embedding: {default: 8, above: 0, doc: Size of a token's embedding.}
