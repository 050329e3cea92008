# @package _global_
algo:
  name: pfedme
  _target_: fedrun.algorithms.pfedme.PFedMe
  _traits_: {printed_name: pFedMe}
  personal_lr: "${adaptable:0.05}"
  _settings_:
    mu: {default: 15.0, above: 0, doc: How strongly the personal model and the client's weights pull at each other.}
    steps: {default: 5, above: 0, at_most: 10000, doc: The personal model's steps on each batch.}
    personal_lr: {default: 0.05, above: 0, doc: The personal model's learning rate.}
# The paper's clients take plain steps.
client: {momentum: 0.0}
