name: poisson
_target_: fedrun.participation.poisson.Poisson
_traits_: {printed_name: Poisson, samples_independently: true}
_settings_:
  dropout: uniform
  stragglers: uniform
  spread: uniform
