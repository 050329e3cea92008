# @package _global_
data:
  name: table
  _target_: fedrun.data.readers.table.table
  _settings_:
    label: {default: null, type: str, doc: The label column; else `label`.}
    client: {default: null, type: str, doc: The column of client ids.}
    features: {default: null, type: [str, list], doc: Else all other columns.}
    categorical:
      default: null
      type: [str, list]
      doc: Columns to one-hot encode although they hold numbers.
    decimal: {default: auto, choices: [auto, point, comma], doc: Decimal mark.}
    max_tags: {default: 500, above: 0, doc: Most frequent tags kept.}
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
client: {lr: 0.05}
