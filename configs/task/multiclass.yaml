name: multiclass
_target_: fedrun.tasks.multiclass.Multiclass
