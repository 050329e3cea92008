# @package _global_
algo:
  name: fedep
  _target_: fedrun.algorithms.fedep.FedEP
  _settings_:
    burn_in_rounds: fedpa
    precision:
      default: 0.05
      above: 0
      doc: λ, for each example. Times the clients and `client.lr`, it should stay below 1.
server: {weighting: uniform}
