# Skew over coarse labels and within each, as in federated CIFAR-100.
name: pachinko
alpha: 0.1
