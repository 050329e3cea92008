defaults:
  - fedavgm_stackoverflow
