# Later wins: the defaults, the data set's recipe, the model's, the other groups' choices, values
# tuned for that algorithm on that data, the experiment, and then the command line.
defaults:
  - schema
  - _self_
  - data: digits
  - model: null
  - model_recipe: null  # chosen by fedrun/config/compose.py
  - partition: null
  - algo: fedavg
  - task: null
  - participation: null
  - compress: null
  - attack: null
  - privacy: null
  - aggregate: null
  - logger: null
  - optional tuned: ${algo}_${data}
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# fedrun names, locks and fills the folders itself, so that Hydra overwrites nothing.
hydra:
  output_subdir: null
  run:
    dir: ""
  sweep:
    dir: ""
    subdir: ""
