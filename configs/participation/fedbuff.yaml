name: fedbuff
_target_: fedrun.participation.fedbuff.FedBuff
_traits_: {printed_name: FedBuff, is_asynchronous: true}
_settings_:
  concurrency: {default: 100, above: 0, at_most: 100000, doc: Number of clients that train at any time.}
  dropout: uniform
  stragglers: uniform
  spread: uniform
