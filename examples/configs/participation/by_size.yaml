# fedrun --config-dir configs participation=by_size
_target_: rounds.BySize
