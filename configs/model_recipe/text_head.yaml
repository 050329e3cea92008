# @package _global_
# Adagrad's steps do not depend on the loss's scale, so these suit both classes and tags.
rounds: 200
client: {lr: 2.0, momentum: 0.9, epochs: 2, batch_size: 100, reduction: mean}
server: {optimizer: adagrad, lr: 3.0, epsilon: 1.0e-5}
algo: {burn_in_rounds: 100}
