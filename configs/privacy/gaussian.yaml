# @package _global_
defaults:
  - override /participation: poisson
privacy:
  name: gaussian
  _target_: fedrun.stages.gaussian.Gaussian
  _settings_:
    clip: {default: 1.0, above: 0, condition: false, doc: Largest norm of a client's delta.}
    noise: {default: null, type: float, at_least: 0, doc: "z: the noise, in units of `clip`."}
    epsilon: {default: null, type: float, above: 0, doc: Finds the noise that spends it in `rounds`.}
    delta: {default: 1.0e-5, above: 0, below: 1, doc: δ.}
    adaptive: {default: false, condition: false, doc: "`clip` moves towards the median norm."}
    accountant: {default: pld, choices: [pld, rdp], doc: "`rdp` gives a looser bound on ε."}
server: {weighting: uniform}
