# @package _global_
algo: {name: scaffold}
# The control variates assume plain SGD on the clients.
client: {momentum: 0.0}
