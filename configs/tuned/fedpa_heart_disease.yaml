# @package _global_
# The same 100 steps, as epochs to sample from.
client: {epochs: 5, steps_per_epoch: 20}
algo: {burn_in_rounds: 5}
