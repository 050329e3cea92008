# @package _global_
# Four hospitals, with FLamby's split, model and tuned values.
data:
  name: heart_disease
  _target_: fedrun.data.readers.heart.heart_disease
  _traits_: {printed_name: Heart Disease}
  _settings_:
    min_client_size: arrays
    max_client_size: arrays
model: {name: logit}
rounds: 15
cohort: all
algo: {burn_in_rounds: 5}
client: {lr: 0.001, epochs: 5, steps_per_epoch: 20, batch_size: 4}  # 100 steps
