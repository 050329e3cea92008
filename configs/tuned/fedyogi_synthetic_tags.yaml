# @package _global_
defaults:
  - fedyogi_stackoverflow
