# The rows are sorted by label and cut into shards. Each client gets partition.shards of them.
name: shards
_target_: fedrun.partitions.few_classes.by_shards
_traits_: {needs_labels: true}
_settings_:
  shards: {default: 2, above: 0, doc: Shards for each client.}
