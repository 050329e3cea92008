# @package _global_
algo:
  name: fedbabu
  _target_: fedrun.algorithms.fedbabu.FedBABU
  _traits_: {printed_name: FedBABU}
eval: {finetune_epochs: 5}
