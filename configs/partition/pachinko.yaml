# Skew over coarse labels and within each, as in federated CIFAR-100.
name: pachinko
alpha: 0.1
_target_: fedrun.partitions.pachinko.pachinko
_traits_: {needs_labels: true}
_settings_:
  fine_alpha: {default: 10.0, above: 0, doc: The α within a coarse label.}
