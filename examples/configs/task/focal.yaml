# fedrun --config-dir configs task=focal task.gamma=1
_target_: focal.Focal
gamma: 2.0
