name: poisson
_target_: fedrun.participation.poisson.Poisson
_settings_:
  dropout: uniform
  stragglers: uniform
  spread: uniform
