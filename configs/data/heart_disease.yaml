# @package _global_
# Four hospitals, with FLamby's split, model and tuned values.
data:
  name: heart_disease
  _target_: fedrun.data.readers.heart.heart_disease
model: {name: logit}
rounds: 15
cohort: all
client: {lr: 0.001, epochs: 1, steps_per_epoch: 100, batch_size: 4}
