# @package _global_
defaults:
  - fedavgm_stackoverflow
