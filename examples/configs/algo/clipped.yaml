# fedrun --config-dir configs algo=clipped algo.tau=0.5
name: custom
_target_: mine.Clipped
tau: 1.0
