name: fedpa
_target_: fedrun.algorithms.fedpa.FedPA
_settings_:
  burn_in_rounds: {default: 20, at_least: 0, doc: Rounds of FedAvg first.}
  burn_in_epochs: {default: 1, at_least: 0, doc: Epochs that a client discards before it samples.}
  shrinkage: {default: 0.01, at_least: 0, doc: ρ; 0 only averages iterates.}
