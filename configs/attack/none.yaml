# All clients are honest.
name: none
_target_: fedrun.Stage
_traits_: {changes_nothing: true}
