# @package _global_
# FedAvg with Yogi on the server (Reddi et al., Adaptive Federated Optimization, ICLR 2021).
algo:
  name: fedyogi
  _target_: fedrun.algorithms.fedavg.FedAvg
  _traits_: {printed_name: FedYogi}
server: {optimizer: yogi, lr: 0.03, momentum: 0.9, beta2: 0.99, epsilon: 1.0e-3}
