# @package _global_
algo:
  name: fedexp
  _target_: fedrun.algorithms.fedexp.FedExP
  _traits_: {printed_name: FedExP}
  _settings_:
    epsilon: {default: 1.0e-3, above: 0, doc: The ε that limits the server's step.}
# The method chooses the server's step itself.
server: {optimizer: sgd, lr: 1.0, momentum: 0.0}
