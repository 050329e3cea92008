# @package _global_
defaults:
  - sequences
