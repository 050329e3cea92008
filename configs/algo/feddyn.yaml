name: feddyn
_target_: fedrun.algorithms.feddyn.FedDyn
_settings_:
  alpha: {default: 0.01, above: 0, doc: Weight of the dynamic regulariser.}
