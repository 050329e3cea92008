name: mlflow
_target_: fedrun.runs.loggers.mlflow.MLflow
_settings_:
  project: wandb
  uri: {default: null, type: str, doc: The tracking server or store; `null` uses MLflow's default.}
