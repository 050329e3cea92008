# Pieces of the rows sorted by label.
name: shards
