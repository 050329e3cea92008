# @package _global_
algo:
  name: gossip
  _target_: fedrun.algorithms.gossip.Gossip
  _traits_: {printed_name: Gossip}
  _settings_:
    topology: {default: ring, doc: "`ring`, `random`, `complete`, or a file with an edge on each line."}
cohort: all
server: {optimizer: sgd, lr: 1.0, momentum: 0.0, weighting: uniform}
