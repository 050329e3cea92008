# @package _global_
# Two epochs, so that FedPA has one to sample from.
rounds: 100
client: {optimizer: adamw, lr: 0.003, weight_decay: 0.0, epochs: 2, batch_size: 16, reduction: mean}
server: {optimizer: sgd, lr: 1.0, momentum: 0.0}
algo: {burn_in_rounds: 20}
