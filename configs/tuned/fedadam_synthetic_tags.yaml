defaults:
  - fedadam_stackoverflow
