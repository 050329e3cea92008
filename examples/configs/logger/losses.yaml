# fedrun --config-dir configs logger=losses
_target_: rounds.Losses
