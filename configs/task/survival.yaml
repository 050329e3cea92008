name: survival
_target_: fedrun.tasks.survival.Survival
_traits_: {has_labels: true}
