# @package _global_
algo:
  name: scaffold
  _target_: fedrun.algorithms.scaffold.Scaffold
  _traits_: {printed_name: SCAFFOLD}
# The control variates assume plain SGD on the clients.
client: {momentum: 0.0}
