name: uniform
_target_: fedrun.participation.uniform.Uniform
_settings_:
  dropout: {default: 0.0, at_least: 0, below: 1, doc: The probability that a sampled client fails.}
  stragglers:
    default: 0.0
    at_least: 0
    at_most: 1
    doc: The probability that a client does only a random part of its steps.
  spread:
    default: 1.0
    at_least: 0
    at_most: 10
    doc: "How much the clients' speeds differ: σ of their log-normal distribution."
