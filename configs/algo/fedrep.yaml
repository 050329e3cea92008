name: fedrep
_target_: fedrun.algorithms.fedrep.FedRep
_traits_: {printed_name: FedRep}
_settings_:
  head_epochs: {default: 5, above: 0, at_most: 1000000, doc: "Epochs for the head, before the body trains."}
