# @package _global_
# FedAvg with server momentum (Hsu, Qi and Brown, arXiv 1909.06335).
algo: {name: fedavgm}
server: {optimizer: sgd, lr: 0.5, momentum: 0.9}
