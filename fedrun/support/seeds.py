"""Seed every random draw from (seed, purpose, round, client).

So a checkpoint needs no generator state, evaluation cannot disturb training, and a client sees
the same batches whichever process trains it.
"""

import random
import zlib

import numpy as np


def generator(seed: int, purpose: str, round: int = 0, client: int = 0) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), round, client, seed])


def seed_globally(seed: int, purpose: str, round: int = 0, client: int = 0) -> None:
    """Seed PyTorch, NumPy and `random`, from which weight initialisers and users' code draw."""
    import torch

    key = int(generator(seed, purpose, round, client).integers(2**63))
    torch.default_generator.manual_seed(key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)
    np.random.seed(key % 2**32)
    random.seed(key)
