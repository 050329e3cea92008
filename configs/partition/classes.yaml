# Each client has exactly partition.classes classes.
name: classes
_target_: fedrun.partitions.few_classes.by_classes
_traits_: {needs_labels: true}
_settings_:
  classes: {default: 1, above: 0, doc: Classes for each client.}
