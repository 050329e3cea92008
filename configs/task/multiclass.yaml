name: multiclass
_target_: fedrun.tasks.multiclass.Multiclass
_traits_: {has_labels: true, one_class_per_row: true, takes_logits: true}
