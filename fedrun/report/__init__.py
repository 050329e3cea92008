"""Turn run folders into tables and plots. This package must not import torch."""
