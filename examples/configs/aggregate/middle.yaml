# fedrun --config-dir configs aggregate=middle
_target_: rounds.Median
