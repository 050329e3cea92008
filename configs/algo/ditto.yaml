name: ditto
_target_: fedrun.algorithms.ditto.Ditto
_traits_: {printed_name: Ditto}
_settings_:
  mu: {default: 0.1, at_least: 0, doc: How strongly the personal model is pulled towards the global one.}
