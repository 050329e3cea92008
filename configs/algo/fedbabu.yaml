# @package _global_
algo:
  name: fedbabu
  _target_: fedrun.algorithms.fedbabu.FedBABU
eval: {finetune_epochs: 5}
