# @package _global_
# FedPA's two-dimensional example: 100 samples of 40 steps, after one epoch of burn-in.
defaults:
  - override /data: least_squares

client: {epochs: 101}
