"""Compare each path with a plain PyTorch loop, on randomly built modules."""

import os

import numpy as np
import pytest
import random_models
import torch
from plain import Loop, batches
from support import assert_close, simulate, slow, uneven

from fedrun.engine.network.layers import use_keyed_dropout
from fedrun.support import seeds

NUMBERS = range(int(os.environ.get("FEDRUN_TEST_MODELS", 44)))
STEPS = [
    "client.momentum=0.5",
    "client.weight_decay=0.1 client.clip_norm=1",
    "client.optimizer=adamw client.lr=1e-3",
]


class Untouched(Loop):
    """Trains a fresh module that the engine never touched. Only the dropout masks are shared."""

    def __init__(self, experiment):
        super().__init__(experiment)
        seeds.seed_globally(0, "model")
        self.model = random_models.build(experiment.settings.model.number, 3).double()
        use_keyed_dropout(self.model)

    def steps(self, round, client, size):
        noise = seeds.generator(0, "keys", round, client)
        for batch in batches(self.config, round, client, size):
            if not getattr(self, "keys", None):
                self.keys = noise.integers(2**31, size=size).tolist()[:: self.config.batch_size]
            yield batch

    def backward(self, model, x, y, client):
        key = self.keys.pop(0)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout) and layer.p:
                layer.key.value, layer.key.uses = key, 0
        super().backward(model, x, y, client)


@pytest.mark.parametrize("number", [*NUMBERS[:4], *map(slow, NUMBERS[4:])])
def test_each_path_equals_a_plain_loop(number):
    rng = np.random.default_rng(number)
    data = uneven(rng.integers(2, 12, 4), (random_models.STEPS, random_models.WIDTH))
    model = f"model=custom model._target_=random_models.build +model.number={number}"
    line = f"{data} {model} precision=fp64 client.batch_size=4 client.epochs=2 {rng.choice(STEPS)}"
    batched, alone = (simulate(f"{line} rounds=2 engine.batch_clients={most}") for most in (4, 1))

    loop = Untouched(alone.experiment)
    loop.round(1)
    loop.round(2)
    for run in (batched, alone):
        assert_close(run.model, dict(loop.model.state_dict()), 1e-7)
