name: median
_target_: fedrun.stages.median.Median
