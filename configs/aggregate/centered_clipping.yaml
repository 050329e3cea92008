name: centered_clipping
_target_: fedrun.stages.centered_clipping.CenteredClipping
_traits_: {printed_name: centred clipping}
_settings_:
  radius:
    default: null
    type: float
    above: 0
    doc: Updates are clipped to this distance from the centre; `null` takes their median distance.
  iterations: {default: 3, above: 0, at_most: 10000, doc: How often the centre moves in each round.}
  faulty: krum
  mixing: krum
