name: regression
_target_: fedrun.tasks.regression.Regression
_traits_: {has_labels: true, predicts_quantities: true}
