# @package _global_
# FedAvg with server momentum (Hsu, Qi and Brown, arXiv 1909.06335).
algo:
  name: fedavgm
  _target_: fedrun.algorithms.fedavg.FedAvg
  _traits_: {printed_name: FedAvgM}
server: {optimizer: sgd, lr: 0.5, momentum: 0.9}
