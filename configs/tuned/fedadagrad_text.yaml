defaults:
  - fedadagrad_stackoverflow
