# @package _global_
# Texts with labels or tags. The recipe is FedPA's for Stack Overflow tags.
data:
  name: text
  _target_: fedrun.data.readers.text.text
  _traits_: {holds_out_clients: true, model_recipe_prefix: text_}
  test_fraction: 0.1
  tokenizer: "${adaptable:bag}"
  _settings_:
    text:
      default: null
      type: [str, list]
      group_wide: true
      doc: The columns of text; `null` uses the one called `text`.
    prompt:
      default: null
      type: [str, list]
      implies_task: next_token
      doc: For instruction tuning, the columns that make up the user's message.
    response:
      default: null
      type: str
      implies_task: next_token
      doc: The column of responses, on which the loss is taken.
    messages:
      default: null
      type: str
      implies_task: next_token
      doc: In place of those two, a column of conversations, each a list of `role` and `content`.
    max_words:
      default: 10000
      above: 0
      condition: next_token
      group_wide: true
      doc: How many of the most frequent words or tokens are kept.
    tokenizer:
      default: bag
      condition: next_token
      choices: [bag, chars, words]
      doc: How text becomes input. If the model needs the order, `bag` becomes `chars` for the next token and `words` for labels.
    max_length:
      default: null
      type: int
      at_least: 2
      at_most: 100000
      condition: next_token
      doc: Most tokens in a row; `null` is 80 for the next token, 128 for labels and 512 for a conversation.
    label: table
    client: table
    group: table
    time: table
    split: table
    test_path: table
    val_path: table
    date_format: table
    decimal: table
    missing: table
    missing_values: table
    header: table
    columns: table
    separator: table
    row_end: table
    sheet: table
    encoding: table
    verbatim: table
    positive: arrays
    max_tags: table
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
rounds: 1500
client: {lr: "${adaptable:50.0}", momentum: 0.9, batch_size: 100, reduction: sum}
server: {optimizer: adagrad, lr: "${adaptable:5.0}", epsilon: 1.0e-5}
algo: {burn_in_rounds: 800}
