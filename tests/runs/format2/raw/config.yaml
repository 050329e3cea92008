# fedrun format 2
seed: 0
rounds: 4
cohort: 10
name: null
label: null
start_from: null
device: cpu
workers: auto
threads: auto
precision: fp64
algo:
  name: fedavg
  _target_: null
client:
  optimizer: sgd
  lr: 0.05
  momentum: 0.0
  weight_decay: 0.0
  epochs: 5
  steps_per_epoch: null
  batch_size: 20
  reduction: mean
  class_weight: none
  clip_norm: null
  schedule: constant
  lr_decay: 0.99
server:
  optimizer: sgd
  lr: 1.0
  momentum: 0.0
  beta2: 0.99
  epsilon: 0.001
  bias_correction: false
  weighting: size
data:
  name: arrays
  _target_: null
  path: raw.npz
  val_fraction: 0.0
  split_by: auto
  train_size: null
  unit_norm: false
  binary: false
  task: auto
  positive: null
  shape: null
  padding: auto
  tokenizer: bag
  max_length: null
  max_words: 10000
  test_fraction: 0.2
  min_client_size: 1
  max_client_size: null
partition:
  name: auto
  seed: 0
  clients: 3
  alpha: 0.5
  convention: prior
  fine_alpha: 10.0
  shards: 2
  classes: 1
model:
  name: lr
  _target_: null
  bias: true
eval:
  every: 1
  train: false
  max_examples: null
  final: false
  clients: auto
  finetune_epochs: 0
stop:
  patience: null
  target: null
  metric: null
  bars: null
checkpoint:
  every: 3
engine:
  batch_clients: auto
  subspace: true
ntk:
  enabled: false
task:
  name: auto
  _target_: null
participation:
  name: uniform
  _target_: null
  dropout: 0.0
  stragglers: 0.0
  spread: 1.0
compress:
  name: qsgd
  _target_: null
  bits: 8
attack:
  name: none
  _target_: null
privacy:
  name: none
  _target_: null
aggregate:
  name: mean
  _target_: null
logger:
  name: none
  _target_: null
