"""The hooks through which a part sees layers, evaluates models, and changes batches."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain import Loop, assert_equals_a_plain_loop
from support import ROOT, arrays, assert_close, engine_of, simulate, small_cifar, uneven
from torch import nn

import fedrun
from fedrun.engine.local.batches import ChunkWork

IMAGES = (1, 18, 18)
HERE = "parts.test_open_round"


def clients_of(experiment, engine, ids=(0, 2, 1)):
    data, trainer = experiment.data, engine.runner.trainer
    work = ChunkWork(1, list(ids), data.sizes[list(ids)])
    return trainer.make_clients(engine.state, work, data.examples_of(ids))


def modules_and_rows(experiment, clients, weights):
    """Yield for each client a plain module with its weights, in evaluation mode, and its rows."""
    for client, own in zip(clients.ids, weights, strict=True):
        module, rows = (
            copy.deepcopy(experiment.network.module).eval(),
            experiment.data.examples_of([client]),
        )
        module.load_state_dict(clients.layout.views(own), strict=False)
        yield module, torch.tensor(rows.x), torch.tensor(rows.y)


@pytest.mark.parametrize("model", ["lenet", "lr"])
def test_views_are_the_modules_own_parameters_and_flatten_undoes_them(model):
    with engine_of(f"{uneven(shape=IMAGES)} model={model} engine.subspace=false") as started:
        clients = clients_of(*started)
        layout, weights = clients.layout, clients.train(1)
        named = started[0].network.state_dict(weights[1], {})
    assert_close({name: rows[1] for name, rows in layout.views(weights).items()}, named)
    assert layout.flatten(layout.views(weights)).equal(weights)
    assert layout.flatten(layout.views(weights.T.contiguous().T)).equal(weights)
    in_head = {name for name, view in layout.views(layout.mask(layout.head)).items() if view.all()}
    assert in_head == ({"fc3.weight", "fc3.bias"} if model == "lenet" else {"weight", "bias"})
    with pytest.raises(fedrun.UsageError, match="no layer"):
        layout.mask("fc9")
    with pytest.raises(fedrun.UsageError, match="last axis"):
        layout.views(weights[:, 1:])


@pytest.mark.parametrize("model", ["cnn", "mlp model.width=5", "lr"])
def test_evaluating_equals_plain_pytorch_and_leaves_training_as_it_was(model, monkeypatch):
    monkeypatch.setattr("fedrun.engine.local.plan.Plan.rows_at_once", 7)
    line = f"{uneven(shape=(1, 8, 8))} model={model} precision=fp64 engine.subspace=false"
    with engine_of(f"{line} client.momentum=0.5") as (experiment, engine), torch.no_grad():
        undisturbed = clients_of(experiment, engine).train(2)
        clients = clients_of(experiment, engine)
        weights = clients.train(1)
        losses = clients.mean_loss()
        sums = clients.evaluate(lambda batch: {"z": batch.one_hot.T @ batch.outputs})
        squares = clients.sum_example_gradients(lambda gradients: gradients.square().sum(0))
        clients.kronecker_factors()
        clients.gauss_newton_diagonals()
        clients.batch_gradient()
        assert clients.train(1).equal(undisturbed)
    for row, (module, x, y) in enumerate(modules_and_rows(experiment, clients, weights)):
        each = F.cross_entropy(module(x), y, reduction="none")
        assert losses[row].item() == pytest.approx(each.mean().item())
        assert_close(sums["z"][row], F.one_hot(y, 3).double().T @ module(x).detach(), 1e-10)
        gradients = [
            torch.autograd.grad(loss, module.parameters(), retain_graph=True) for loss in each
        ]
        expected = [sum(g.square() for g in by_row) for by_row in zip(*gradients, strict=True)]
        assert_close(
            [view[row] for view in clients.layout.views(squares).values()], expected, 1e-10
        )


def one_position(input_shape, outputs):
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(4, outputs))


def test_kronecker_factors_cover_the_layers_that_fast_kernels_compute():
    with engine_of(f"{uneven((3, 2, 2), shape=(1, 20, 20))} model=cnn") as started:
        factors = clients_of(*started).kronecker_factors()
    sides = {name: (a.shape[1], b.shape[1]) for name, (a, b) in factors.items()}
    assert sides["conv2.weight"] == (32 * 9 + 1, 64) and len(sides) == 4
    assert all(a[:, -1, -1].allclose(torch.ones(3)) for a, _ in factors.values())


def test_a_declared_pull_and_offset_equal_a_correction():
    with engine_of(f"{uneven()} model=mlp precision=fp64 client.momentum=0.5") as started:
        clients = clients_of(*started)
        anchor, offset, strength = clients.noise(), clients.noise()[0], clients.sizes / 50
        declared = clients.train(pull=(strength, anchor), offset=offset)
        clients = clients_of(*started, ids=[0])
        called = clients.train(correction=lambda w: strength[0] * (w - anchor[0]) + offset)
    assert_close(declared[:1], called, 1e-12)


class Mixup(fedrun.Algorithm):
    def change_batch(self, batch):
        return [0.7 * value + 0.3 * value.roll(1, 0) for value in (batch.inputs, batch.targets)]


@pytest.mark.parametrize(
    "model", ["lr", "mlp model.width=5", f"custom model._target_={HERE}.one_position"]
)
def test_changed_batches_equal_a_plain_loop(model):
    class Mixed(Loop):
        def backward(self, model, x, y, client):
            outputs = model(0.7 * x + 0.3 * x.roll(1, 0))
            (
                0.7 * F.cross_entropy(outputs, y) + 0.3 * F.cross_entropy(outputs, y.roll(1))
            ).backward()

    line = f"{uneven(shape=(2, 3, 3))} model={model} precision=fp64 client.batch_size=4"
    assert_equals_a_plain_loop(f"{line} algo=custom algo._target_={HERE}.Mixup", Mixed, rounds=2)


class Dropping(fedrun.Algorithm):
    def change_batch(self, batch):
        return batch.inputs[1:], batch.targets[1:]


class NoGroup(fedrun.Algorithm):
    sums_by_group = 2


class WrongGroup(NoGroup):
    def client_update(self, clients):
        return super().client_update(clients) | {"group": 2}


class UsesServer(fedrun.Algorithm):
    def server_gradient(self, mean, server):
        return server.start - server.as_client().train()[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Dropping", "shapes and types that it got"),
        ("NoGroup", 'needs a "group"'),
        ("WrongGroup", "from 0 to 1"),
        ("UsesServer", "needs rows of its own"),
    ],
)
def test_mistakes_are_explained(name, message):
    with pytest.raises(fedrun.UsageError, match=message):
        simulate(f"{uneven()} rounds=1 algo=custom algo._target_={HERE}.{name}")


def test_the_backdoor_stamps_pixels_before_they_are_standardised():
    rng = np.random.default_rng(0)
    x, y = rng.integers(200, size=(60, 14, 14, 1), dtype=np.uint8), np.arange(60) % 3
    client = np.arange(60) // 15
    line = "precision=fp64 model=mlp model.width=5 client.batch_size=4 rounds=2"
    attack = "attack=backdoor attack.share=0.5 attack.target=1"
    run = simulate(f"{arrays(x, y, client, x_test=x[:40], y_test=y[:40])} {line} {attack}")
    is_poisoned = np.isin(client, [*run.experiment.parts["attack"].faulty]) & (
        np.arange(60) % 3 == 0
    )
    stamped = x.copy()
    stamped[:, -2:, -2:] = 255
    others = y[:40] != 1
    test = {"x_test": stamped[:40][others], "y_test": np.ones(others.sum(), int)}
    poisoned = np.where(is_poisoned[:, None, None, None], stamped, x), np.where(is_poisoned, 1, y)
    by_hand = simulate(f"{arrays(*poisoned, client, **test)} {line}")
    assert_close(run.model, by_hand.model, 1e-12)
    for ours, theirs in zip(run.metrics, by_hand.metrics, strict=True):
        assert ours["attack/success"] == theirs["test/accuracy"]


def test_the_backdoors_stamp_is_white_under_any_standardisation():
    with engine_of(
        f"{small_cifar()} partition=iid partition.clients=2 model=lr attack=backdoor attack.share=1"
    ) as started:
        images = started[0].data.images
        [batch] = clients_of(*started, ids=[0]).batches.first_batches(False)
    corners = batch.examples[0][0][batch.host_rows[0] % 3 == 0][..., -4:, -4:]
    white = (1 - torch.tensor(images.mean)) / torch.tensor(images.std)
    assert len(corners) and corners.allclose(white.view(3, 1, 1))


def test_no_method_names_anything_private():
    files = [*(ROOT / "fedrun/algorithms").glob("*.py"), *(ROOT / "fedrun/stages").glob("*.py")]
    for path in [*files, *(ROOT / "fedrun/participation").glob("*.py")]:
        source = path.read_text()
        assert not re.findall(r"(?<!self)\._[a-zA-Z]\w*|import _\w+|fedrun\.engine", source), path
