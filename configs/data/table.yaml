# @package _global_
data:
  name: table
  _target_: fedrun.data.readers.table.table
  scale: "${adaptable:pooled}"
  _settings_:
    label:
      default: null
      type: str
      group_wide: true
      doc: The column of labels; `null` uses the one called `label`.
    event:
      default: null
      type: str
      implies_task: survival
      doc: The column that holds 1 for an event and 0 for a censored row. `data.label` is then the time.
    client: {default: null, type: str, group_wide: true, doc: The column of client ids.}
    features:
      default: null
      type: [str, list]
      group_wide: true
      doc: The feature columns; `null` uses all other columns.
    exclude: {default: null, type: [str, list], doc: Columns to leave out.}
    categorical:
      default: null
      type: [str, list]
      group_wide: true
      doc: Columns to one-hot encode as they are written.
    decimal:
      default: auto
      choices: [auto, point, comma]
      group_wide: true
      doc: The decimal mark in the file's numbers.
    date_format:
      default: null
      type: [str, list]
      doc: The format of dates, as for `strptime`, such as `%d/%m/%Y`.
    missing:
      default: refuse
      choices: [refuse, drop, fill]
      doc: "What to do about missing cells: `drop` their rows, or `fill` them from the training rows. Rows without a label are dropped."
    missing_values:
      default: null
      type: [str, list]
      doc: More values that mark a missing cell, such as -999.
    scale:
      default: pooled
      choices: [auto, none, pooled, client, periodic, log]
      condition: false
      doc: How numeric features are scaled. Under privacy the default is `periodic`.
    header: {default: auto, type: bool, choices: [auto], doc: Whether the file has a row of column names.}
    columns:
      default: null
      type: [str, list]
      doc: Names for the columns; without them or a header, they are `c1`, `c2`, …
    sheet: {default: null, type: str, doc: The sheet to read from a workbook.}
    encoding: {default: null, type: str, doc: The file's text encoding; `null` detects it.}
    verbatim:
      default: false
      doc: Keep rows of totals, repeated images, mixed signs and lookalike classes as they are in the file.
    shape: arrays
    positive: arrays
    max_tags: {default: 500, above: 0, group_wide: true, doc: How many of the most frequent tags are kept.}
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
client: {lr: "${adaptable:0.05}"}
