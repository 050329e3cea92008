name: wandb
_target_: fedrun.runs.loggers.wandb.WandB
_settings_:
  project: {default: null, type: str, doc: "W&B's project, by default `fedrun`; MLflow's experiment, by default the sweep's name."}
