name: shards
