# @package _global_
# The next character of Shakespeare's speeches, with the roles as clients.
data:
  name: shakespeare
  _target_: fedrun.data.readers.tff.shakespeare
  _traits_: {printed_name: Shakespeare}
  task: next_token
  _settings_:
    task:
      default: next_token
      choices: [next_token]
      doc: The task is always to predict the next token, since there are no labels.
    text: text
    client: table
    missing_values: table
    header: table
    columns: table
    separator: table
    row_end: table
    sheet: table
    encoding: table
    tokenizer: text
    max_length: text
    max_words: text
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
model: {name: lstm}
eval: {every: 10}
