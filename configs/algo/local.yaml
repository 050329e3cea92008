name: local
_target_: fedrun.algorithms.local.Local
_traits_: {printed_name: Local}
