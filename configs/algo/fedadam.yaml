# @package _global_
# FedAvg with Adam on the server (Reddi et al., Adaptive Federated Optimization, ICLR 2021).
algo:
  name: fedadam
  _target_: fedrun.algorithms.fedavg.FedAvg
  _traits_: {printed_name: FedAdam}
server: {optimizer: adam, lr: 0.03, momentum: 0.9, beta2: 0.99, epsilon: 1.0e-3}
