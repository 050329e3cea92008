# @package _global_
algo:
  name: laplace
  _target_: fedrun.algorithms.laplace.Laplace
  _traits_: {printed_name: Laplace}
  _settings_:
    curvature:
      default: auto
      choices: [auto, full, kronecker, diagonal]
      doc: The form of each client's Gauss-Newton matrix; `auto` goes by the model and the round.
    damping: {default: 1.0e-3, at_least: 0, doc: The λ that is added to each client's curvature.}
# The new θ is the mean of the product, which weights the clients by their sizes.
server: {optimizer: sgd, lr: 1.0, momentum: 0.0, weighting: size}
