# Clients of unequal size with the same mix of labels; the smaller partition.alpha, the more unequal.
name: quantity
_target_: fedrun.partitions.plain.quantity
