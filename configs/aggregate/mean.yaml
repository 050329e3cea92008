# The weighted mean.
name: mean
_target_: fedrun.Stage
_traits_: {changes_nothing: true}
