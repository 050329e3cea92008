# The rows are shuffled and divided into clients of equal size.
name: iid
_target_: fedrun.partitions.plain.iid
_traits_: {printed_name: IID}
