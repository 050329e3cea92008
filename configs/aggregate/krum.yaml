name: krum
_target_: fedrun.stages.krum.Krum
_traits_: {printed_name: Krum}
_settings_:
  faulty: {default: 0.2, at_least: 0, below: 0.5, doc: Share of the updates that may be faulty.}
  mixing: {default: false, doc: First replace each update by the mean of its nearest neighbours.}
