name: poisson
_target_: fedrun.participation.poisson.Poisson
_traits_: {samples_independently: true}
_settings_:
  dropout: uniform
  stragglers: uniform
  spread: uniform
