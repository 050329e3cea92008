name: lr
