# @package _global_
data:
  name: table
  _target_: fedrun.data.readers.table.table
  scale: "${adaptable:pooled}"
  _settings_:
    label: {default: null, type: str, doc: The label column; else `label`.}
    client: {default: null, type: str, doc: The column of client ids.}
    features: {default: null, type: [str, list], doc: Else all other columns.}
    exclude: {default: null, type: [str, list], doc: Columns to leave out.}
    categorical:
      default: null
      type: [str, list]
      doc: Columns to one-hot encode as they are written.
    decimal: {default: auto, choices: [auto, point, comma], doc: Decimal mark.}
    date_format: {default: null, type: [str, list], doc: "As for `strptime`, such as `%d/%m/%Y`."}
    missing:
      default: refuse
      choices: [refuse, drop, fill]
      doc: "`drop` the rows, or `fill` from the training rows. Rows without a label are dropped."
    missing_values: {default: null, type: [str, list], doc: "More values that mean missing, as -999."}
    scale:
      default: pooled
      choices: [auto, none, pooled, client, periodic, log]
      condition: false
      doc: How numbers are scaled. Under privacy it is `periodic`.
    header: {default: auto, type: bool, choices: [auto], doc: Whether a row names the columns.}
    columns: {default: null, type: [str, list], doc: "The columns' names; else `c1`, `c2`, …"}
    sheet: {default: null, type: str, doc: Of a workbook.}
    encoding: {default: null, type: str, doc: "Else UTF-8, UTF-16 or Windows-1252."}
    verbatim:
      default: false
      doc: Keep totals, repeated images, mixed signs and lookalike classes as they stand.
    shape: arrays
    positive: arrays
    max_tags: {default: 500, above: 0, doc: Most frequent tags kept.}
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
client: {lr: "${adaptable:0.05}"}
