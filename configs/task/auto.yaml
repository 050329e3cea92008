# The task is inferred from the labels.
name: auto
