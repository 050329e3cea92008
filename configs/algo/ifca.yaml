# @package _global_
algo:
  name: ifca
  _target_: fedrun.algorithms.ifca.IFCA
  _traits_: {printed_name: IFCA}
  _settings_:
    clusters: {default: 2, above: 0, at_most: 1000, doc: The number of models.}
    patience: {default: 10, type: [int, "null"], above: 0, doc: "Rounds after which a model that nobody chooses starts again; `null` is never."}
server: {optimizer: sgd, lr: 1.0, momentum: 0.0}
