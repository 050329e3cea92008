name: dpsgd
_target_: fedrun.stages.dpsgd.DPSGD
_traits_:
  printed_name: DP-SGD
  budget: epsilon
  epsilon_depends_on: [client.epochs, client.steps_per_epoch, client.batch_size, algo.head_epochs]
_settings_:
  clip: {default: 1.0, above: 0, condition: false, doc: Each example's gradient is clipped to this norm.}
  noise: gaussian
  epsilon: gaussian
  delta: gaussian
