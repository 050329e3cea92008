# @package _global_
# An .npz file with x_train and y_train, or a folder with a file for each array.
data:
  name: arrays
  _target_: fedrun.data.readers.arrays.arrays
  _traits_: {may_hold_token_ids: true, holds_any_targets: true}
  tokenizer: "${adaptable:bag}"
  _settings_:
    scale:
      default: auto
      choices: [auto, none, pooled, log]
      condition: false
      doc: How numeric features are scaled; `auto` is `pooled` if they are far from order 1.
    client:
      default: null
      type: str
      doc: The arrays that hold the clients' ids, such as `subject` for `subject_train`; `null` uses `client`.
    group: table
    time: table
    test_path: table
    val_path: table
    task:
      default: auto
      choices: [auto, multiclass, multilabel, regression, next_token, segmentation, survival]
      group_wide: true
      doc: The kind of task; `auto` infers it from the labels. `custom` is the same as `task=custom`.
    positive:
      default: null
      type: [str, list, bool]
      doc: The labels that count as 1; all others are 0.
    shape: {default: null, type: list, doc: "Reshape each flat row to this, such as `[1,28,28]`."}
    padding:
      default: auto
      type: [int, "null"]
      choices: [auto]
      doc: "The id that pads rows of tokens; `auto` is 0, unless 0 occurs between other ids."
    tokenizer: text
    max_length: text
    max_words: text
    test_fraction:
      default: 0.2
      at_least: 0
      below: 1
      group_wide: true
      doc: Share of the data held out for testing, if it has no test split.
    min_client_size: {default: 1, above: 0, group_wide: true, doc: Clients with fewer rows are dropped.}
    max_client_size:
      default: null
      type: int
      above: 0
      group_wide: true
      doc: Each client keeps only this many of its first rows.
client: {lr: "${adaptable:0.05}"}
