# The rows are sorted by label and cut into shards. Each client gets partition.shards of them.
name: shards
