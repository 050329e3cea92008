# @package _global_
# The head trains much as it does alone. AdamW on the clients would push a rare tag down as hard
# as its few rows push it up.
defaults:
  - text_head
  - _self_

rounds: 100
model: {lora_scale: 0.001}
client: {batch_size: 32}
server: {lr: 1.0}
algo: {burn_in_rounds: 50}
