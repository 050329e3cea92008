# @package _global_
# Images or texts from Hugging Face's library `datasets`, by name or from a local folder.
data:
  name: huggingface
  _target_: fedrun.data.readers.libraries.huggingface
  tokenizer: "${adaptable:bag}"
  _settings_:
    source: torchvision
    subset: {default: null, type: str, doc: The configuration of a data set that has several.}
    image: {default: null, type: str, doc: The column of images; `null` uses the only one.}
    text: text
    label: table
    client: table
    group: table
    time: table
    prompt: text
    response: text
    messages: text
    image_size: images
    tokenizer: text
    max_length: text
    max_words: text
    positive: arrays
    task: arrays
    test_fraction: arrays
    min_client_size: arrays
    max_client_size: arrays
model: {name: mlp}
client: {lr: "${adaptable:0.05}"}
