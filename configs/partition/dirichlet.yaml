# Label skew; the smaller partition.alpha, the stronger.
name: dirichlet
_target_: fedrun.partitions.dirichlet.dirichlet
_traits_: {printed_name: Dirichlet, needs_labels: true}
_settings_:
  convention:
    default: prior
    choices: [prior, symmetric, per_class]
    doc: Which of three published meanings `alpha` has.
  capped:
    default: false
    doc: With `per_class`, a client that has its equal share of the rows gets no more classes, as in NIID-Bench.
