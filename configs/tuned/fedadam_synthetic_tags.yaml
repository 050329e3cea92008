# @package _global_
defaults:
  - fedadam_stackoverflow
