# Logistic regression with the first class's logit fixed at 0, from torch's random start.
name: logit
_target_: fedrun.models.small.Logit
