defaults:
  - fedyogi_stackoverflow
