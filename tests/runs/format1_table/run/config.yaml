# fedrun format 1
seed: 0
rounds: 2
cohort: 10
name: null
start_from: null
device: auto
workers: auto
threads: auto
precision: fp64
algo:
  _target_: null
  name: fedavg
  burn_in_rounds: 20
  burn_in_epochs: 1
  shrinkage: 0.01
  mu: 0.01
client:
  lr: 0.05
  momentum: 0.0
  weight_decay: 0.0
  epochs: 5
  steps_per_epoch: null
  batch_size: 20
  reduction: mean
  clip_norm: null
  schedule: constant
  lr_decay: 0.99
server:
  optimizer: sgd
  lr: 1.0
  momentum: 0.0
  beta2: 0.99
  epsilon: 0.001
  weighting: size
data:
  _target_: null
  name: table
  path: t.csv
  label: null
  client: site
  text: null
  features: null
  categorical: null
  decimal: auto
  task: auto
  max_words: 10000
  max_tags: 500
  min_client_size: 1
  max_client_size: null
  test_fraction: 0.2
  val_fraction: 0.0
  split_by: auto
  train_size: null
  augment: true
  image_size: null
  unit_norm: false
  binary: false
  clients: 2
  rows: 1000
  dimensions: 2
  noise: 10.0
partition:
  name: auto
  seed: 0
  clients: 10
  alpha: 0.5
  convention: prior
  fine_alpha: 10.0
  shards: 2
model:
  _target_: null
  name: lr
  bias: true
  width: 200
  scale: 1.0
  norm: auto
eval:
  every: 1
  train: false
  max_examples: null
  final: false
checkpoint:
  every: auto
engine:
  batch_clients: auto
  subspace: true
ntk:
  enabled: false
