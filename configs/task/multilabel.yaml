name: multilabel
_target_: fedrun.tasks.multilabel.Multilabel
_traits_: {has_labels: true, averages_outputs: true, takes_logits: true}
