# @package _global_
data: {name: least_squares}
model: {bias: false}
rounds: 60
cohort: all
client: {lr: 0.2, batch_size: 4, epochs: 11, steps_per_epoch: 40}
server: {lr: 0.1}
algo: {burn_in_rounds: 0, shrinkage: 1.0}
