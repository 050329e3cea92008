name: multi_krum
_target_: fedrun.stages.krum.MultiKrum
_traits_: {printed_name: Multi-Krum}
_settings_:
  faulty: krum
  mixing: krum
