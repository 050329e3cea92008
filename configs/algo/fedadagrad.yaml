# @package _global_
# FedAvg with Adagrad on the server (Reddi et al., Adaptive Federated Optimization, ICLR 2021).
algo:
  name: fedadagrad
  _target_: fedrun.algorithms.fedavg.FedAvg
  _traits_: {printed_name: FedAdagrad}
server: {optimizer: adagrad, lr: "${adaptable:0.3}", momentum: 0.0, epsilon: 1.0e-2}
