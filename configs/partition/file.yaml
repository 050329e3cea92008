# The clients that partition.path lists.
name: file
_target_: fedrun.partitions.file.from_file
_traits_: {comes_before_split: true}
_settings_:
  path:
    default: null
    type: str
    is_path: true
    doc: JSON that lists each client's training rows by number, or a run's `partition.npz`.
