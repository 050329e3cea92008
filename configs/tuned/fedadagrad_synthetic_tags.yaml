# @package _global_
defaults:
  - fedadagrad_stackoverflow
