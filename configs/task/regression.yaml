name: regression
_target_: fedrun.tasks.regression.Regression
