"""Loggers send a run's metrics to TensorBoard, MLflow or Weights & Biases."""
