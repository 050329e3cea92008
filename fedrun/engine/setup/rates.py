"""Choose learning rates that suit the data, where the user has set none."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.task import Task
from fedrun.data.examples import Examples, evenly_spaced, offsets_of, rows_by_client
from fedrun.data.federated import FederatedData
from fedrun.data.prepare.scaling import FeatureScaling
from fedrun.data.prepare.table import TableScaling
from fedrun.data.prepare.words import WordShares
from fedrun.engine.local.batches import ChunkWork, rows_per_batch
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.local.plan import make_plan
from fedrun.engine.network.network import Network
from fedrun.engine.network.trace import trace_network
from fedrun.engine.setup.choices import Choices
from fedrun.engine.state import State
from fedrun.errors import UsageError

_STEPS, _MAX_CLIENTS, _MAX_FLOPS = 30, 32, 1e11  # the limits of one trial of a rate
_MAX_STREAMED_CLIENTS = 3  # Reading their items may be slow.
_MAX_HALVINGS, _HOPELESS_HALVINGS = 60, 10
_TYPICAL_LOGARITHM = 7  # about log(1000)
_MAX_ADAPTIVE_RATE = 0.03
_TYPICAL_ROWS = 100  # stands in for the largest client's size, where that is private


def adapt_rates(
    choices: Choices, data: FederatedData, network: Network, task: Task, algorithm: Algorithm
) -> None:
    has_hidden_layers = len(network.layout) > 2
    if has_hidden_layers and choices.settings.server.optimizer != "sgd":
        # An adaptive optimiser's first steps move every weight by about its rate.
        lr = min(choices.settings.server.lr, _MAX_ADAPTIVE_RATE)
        choices.adapt("server.lr", lr, "a larger one would swamp the hidden layers' weights")
    if data.preparation.find(WordShares) and not data.preparation.find(FeatureScaling):
        _adapt_to_word_shares(choices, data, has_hidden_layers)
        if data.task_traits.averages_outputs and not has_hidden_layers:
            return  # These gradients are bounded, and the recipe's large first steps do no harm.
    elif data.task_traits.averages_outputs and choices.settings.client.reduction == "mean":
        lr = choices.settings.client.lr * max(1, data.outputs // 10)
        choices.adapt("client.lr", lr, "the loss is a mean over many tags")
    if not choices.is_open("client.lr"):
        return
    lr, margin = choices.settings.client.lr, algorithm.rate_margin
    if data.public is None:
        most = _largest_safe_rate(choices.settings, data)
        while margin * lr > most:
            lr /= 2
        choices.adapt("client.lr", lr, "a larger one may be unstable on this many columns")
    else:
        halvings = _halvings_until_stable(margin * lr, choices.settings, data, network, task)
        if halvings >= _HOPELESS_HALVINGS and not choices.settings.data.is_built_in:
            raise UsageError(
                f"Only a rate below {2 * lr / 2**halvings:.0e} is stable here, and it would "
                "learn almost nothing. fedrun does not scale the features that your code gives it. "
                "Standardise them there, or save them for data=arrays, or set client.lr yourself."
            )
        most = _largest_rate_for_windows(choices.settings, data)
        while margin * lr / 2**halvings > most:
            halvings += 1
        choices.adapt("client.lr", lr / 2**halvings, "a larger one is unstable on this data")


def _largest_rate_for_windows(settings: Settings, data: FederatedData) -> float:
    """Return the rate above which a linear model's step on the longest window would overshoot.

    A rare burst, such as a snowfall, fills whole windows, and a short trial seldom meets one.
    """
    is_forecast = data.preparation.file_format.window and data.task_traits.predicts_quantities
    if not is_forecast or settings.model.traits.needs_sequences:
        return math.inf
    x, client = cast(Examples, data.public).x, settings.client
    flat = x.reshape(len(x), -1)
    rows = rows_per_batch(client.batch_size, int(data.sizes.max()))
    longest = np.einsum("ij,ij->i", flat, flat).max() + 1
    return float(2 * (rows if client.reduction == "mean" else 1) / longest)


def _largest_safe_rate(settings: Settings, data: FederatedData) -> float:
    """Return a bound on the learning rate for private data, on which no rate may be tried.

    SGD is stable at rates below one over the loss's curvature. For a linear model, the curvature
    grows with a row's squared length, which is estimated here from the number of columns alone.
    """
    table = data.preparation.find(TableScaling)
    scaling = table or data.preparation.find(FeatureScaling)
    if table and table.frequencies:  # Each frequency adds sin² + cos² = 1.
        columns = {feature["column"] for feature in table.features}
        squared_length = len(table.frequencies) * len(columns)
    elif scaling and scaling.log and not data.is_sparse:
        squared_length = _TYPICAL_LOGARITHM**2 * math.prod(data.input_shape)
    else:
        return math.inf
    client = settings.client
    rows = rows_per_batch(client.batch_size, _TYPICAL_ROWS) if client.reduction == "sum" else 1
    return (1 if data.task_traits.predicts_quantities else 4) / (rows * (squared_length + 1))


def _adapt_to_word_shares(choices: Choices, data: FederatedData, has_hidden_layers: bool) -> None:
    """Adapt the learning rate to features that are relative word frequencies, and so are small."""
    client = choices.settings.client
    rows = 1
    if client.reduction == "sum":
        largest = _TYPICAL_ROWS if choices.settings.data.protect else int(data.sizes.max())
        rows = rows_per_batch(client.batch_size, largest)
    unit = (data.outputs if data.task_traits.averages_outputs else 1) / rows
    lr = (1 - client.momentum if has_hidden_layers else 10) * unit
    if not lr / 10 <= client.lr <= 10 * lr:
        choices.adapt("client.lr", float(f"{lr:.2g}"), "it suits word shares and this many outputs")


def _halvings_until_stable(
    lr: float, settings: Settings, data: FederatedData, network: Network, task: Task
) -> int:
    """Return how often the rate must be halved until training is stable.

    A rate is unstable if some client's first steps, on average, double the untrained loss.
    """
    data = _public_clients(data)
    rows = rows_per_batch(settings.client.batch_size, int(data.sizes.max()))
    count = min(
        _MAX_STREAMED_CLIENTS if data.items else _MAX_CLIENTS,
        int(_MAX_FLOPS / (_STEPS * rows * network.cost.flops)),
    )
    if not count:  # The trial would take minutes.
        return 0
    clients = _hardest_clients(data, count)
    # A user's module may yet be changed by the algorithm's `set_up`, so it is traced later.
    trace = trace_network(settings, network, task, data)[0] if network.is_trusted else None

    def losses(lr: float) -> np.ndarray:
        short = replace(settings.client.with_constant_lr(), epochs=1, steps_per_epoch=_STEPS)
        trial = replace(settings, client=replace(short, lr=lr))
        plan = make_plan(
            trial, data, network, task, trace, memory=0, claims_subspace=True, keeps_state=False
        )
        trainer = ChunkTrainer(plan, Algorithm(), task, LocalParameters(network.module, ()))
        state = State(0, network.initial_weights, network.initial_buffers)
        works = (ChunkWork(1, [client], data.sizes[[client]]) for client in clients)
        chunks = (trainer.train(state, work, data.examples_of(work.ids)) for work in works)
        return np.array([chunk.loss.item() / (chunk.examples or 1) for chunk in chunks])

    untrained = losses(0.0)
    most = untrained + np.maximum(np.abs(untrained), np.abs(untrained).mean())
    if not np.isfinite(most).all():  # No rate will help, and the run will say so.
        return 0
    for halvings in range(_MAX_HALVINGS):
        if (losses(lr / 2**halvings) <= most).all():
            return halvings
    return 0


def _public_clients(data: FederatedData) -> FederatedData:
    """Return the data with the public rows and their clients in place of the training rows."""
    if data.public is data.train:
        return data
    public = cast(Examples, data.public)
    owner = np.zeros(len(public), int) if public.client is None else public.client
    rows = list(rows_by_client(owner).values())
    offsets = offsets_of([len(of_client) for of_client in rows])
    return replace(data, train=public, indices=np.concatenate(rows), offsets=offsets)


def _hardest_clients(data: FederatedData, count: int) -> list[int]:
    """Pick the largest client, the clients with the largest inputs, and a sample of others."""
    chosen = [int(data.sizes.argmax())]
    if isinstance(data.train, Examples) and not (data.images or data.are_token_ids or data.items):
        x = data.train.x
        # SciPy's `power` sorts the entries in place, which would change the run's rounding.
        flat = x.copy() if data.is_sparse else x.reshape(len(x), -1)
        squares = flat.power(2).sum(axis=1) if data.is_sparse else np.einsum("ij,ij->i", flat, flat)
        means = np.add.reduceat(squares[data.indices], data.offsets[:-1]) / data.sizes
        chosen += np.argsort(-means, kind="stable")[: math.ceil(count / 2)].tolist()
    chosen += evenly_spaced(len(data.sizes), count).tolist()
    return list(dict.fromkeys(chosen))[:count]
