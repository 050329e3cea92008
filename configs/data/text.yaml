# @package _global_
# FedPA's recipe for Stack Overflow tags.
data: {name: text, test_fraction: 0.1}
rounds: 1500
client: {lr: 50.0, momentum: 0.9, batch_size: 100, reduction: sum}
server: {optimizer: adagrad, lr: 5.0, epsilon: 1.0e-5}
algo: {burn_in_rounds: 800}
