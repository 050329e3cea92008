# @package _global_
participation:
  name: power_of_choice
  _target_: fedrun.participation.power_of_choice.PowerOfChoice
  _traits_: {printed_name: Power-of-Choice}
  _settings_:
    candidates:
      default: null
      type: int
      above: 0
      doc: The clients that are asked for their loss; `null` is twice the cohort.
    dropout: uniform
    stragglers: uniform
    spread: uniform
server: {weighting: uniform}
