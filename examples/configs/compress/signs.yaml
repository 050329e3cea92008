# fedrun --config-dir configs compress=signs
_target_: rounds.Signs
