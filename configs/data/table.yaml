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
    group:
      default: null
      type: [str, list, bool]
      for_any_part: true
      doc: The columns or array whose rows stay on one side of every split, such as a patient's id. `false` says that there is none.
    time:
      default: null
      type: [str, list, bool]
      for_any_part: true
      doc: The columns or array that order the rows. Each client's last rows are held out. `false` says that the order means nothing.
    window:
      default: null
      type: int
      above: 0
      at_most: 100000
      doc: With `data.time`, predict the label from this many earlier rows.
    horizon: {default: 1, above: 0, at_most: 1000000, doc: How many rows after the window the label is predicted.}
    split:
      default: null
      type: [str, bool]
      doc: The column that says `train`, `val` or `test`. With `false`, neither a column nor a file's name gives a split.
    test_path: {default: null, type: str, is_path: true, doc: "The test split's file, folder or glob."}
    val_path: {default: null, type: str, is_path: true, doc: The same for the validation split.}
    test_clients:
      default: null
      type: [str, list]
      for_any_part: true
      doc: For any data with client ids, the clients that never train. They are scored as `unseen/...`.
    label_noise:
      default: null
      type: float
      at_least: 0
      at_most: 1
      for_any_part: true
      doc: For any data with classes, the share of the training labels that are drawn anew.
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
    sparse:
      default: auto
      type: bool
      choices: [auto]
      condition: false
      doc: Whether one-hot features are stored as a sparse matrix; `auto` if there are more than 500.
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
    separator:
      default: null
      type: str
      doc: The text between two values, such as `::`; `null` finds a usual one.
    row_end: {default: null, type: str, doc: "The text that ends each row, such as `;`."}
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
