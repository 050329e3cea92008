# fedrun --config-dir configs algo=adjusted algo.strength=0.5
_target_: adjusted.LogitAdjusted
_settings_:
  strength: {default: 1.0, at_least: 0, doc: 0 is FedAvg.}
