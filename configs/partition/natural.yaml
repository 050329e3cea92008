# The data's own clients.
name: natural
_target_: fedrun.partitions.plain.natural
_traits_: {keeps_client_ids: true}
