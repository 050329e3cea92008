name: fedpa
_target_: fedrun.algorithms.fedpa.FedPA
_traits_:
  printed_name: FedPA
  fedavg_rounds: burn_in
  burn_in_tags: {fedpa/sampling: 0.0, fedpa/correction: 0.0, fedpa/strength: 0.0}
_settings_:
  burn_in_rounds: {default: 20, at_least: 0, group_wide: true, doc: Rounds of plain FedAvg at the start.}
  burn_in_epochs:
    default: 1
    at_least: 0
    group_wide: true
    doc: Epochs that a client discards before it samples.
  shrinkage:
    default: 0.01
    at_least: 0
    group_wide: true
    doc: Shrinkage ρ of the covariance estimate; 0 only averages the iterates.
  sampler:
    default: iasg
    choices: [iasg, sgld]
    doc: How a client samples; `iasg` averages an epoch's iterates, and `sgld` is Langevin dynamics.
