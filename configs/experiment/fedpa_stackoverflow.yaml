# @package _global_
# FedPA's Stack Overflow benchmark. Add algo=fedavg for its baseline.
defaults:
  - override /data: stackoverflow
  - override /algo: fedpa
