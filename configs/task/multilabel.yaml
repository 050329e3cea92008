name: multilabel
_target_: fedrun.tasks.multilabel.Multilabel
