# Logistic regression with the first class's logit fixed at 0, from torch's random start.
name: logit
_target_: fedrun.models.small.Logit
_traits_: {is_linear: true, trains_one_layer: true, only_task: multiclass}
