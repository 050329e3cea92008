# @package _global_
defaults:
  - override /participation: poisson
privacy:
  name: gaussian
  _target_: fedrun.stages.gaussian.Gaussian
  _traits_: {printed_name: Gaussian, budget: epsilon}
  _settings_:
    clip: {default: 1.0, above: 0, condition: false, doc: Each client's update is clipped to this norm.}
    noise:
      default: null
      type: float
      at_least: 0
      doc: "The noise multiplier z: the noise's standard deviation in units of `clip`."
    epsilon:
      default: null
      type: float
      above: 0
      doc: The budget ε for all rounds. The noise is chosen to spend it.
    delta: {default: 1.0e-5, above: 0, below: 1, doc: "The δ of (ε, δ)-differential privacy."}
    adaptive: {default: false, condition: false, doc: Move `clip` towards the median norm of the updates.}
    accountant: {default: pld, choices: [pld, rdp], doc: How ε is computed; `rdp` gives a looser bound.}
server: {weighting: uniform}
