"""The `Server` that a part's hooks get, and the server's optimisers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedrun.config.schema import ClientSettings, ServerSettings, Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.clients import Clients
from fedrun.contracts.part import Named
from fedrun.contracts.server import Server
from fedrun.engine.local.batches import ChunkWork
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.state import State, clone_tensors
from fedrun.support import seeds

MakeClient = Callable[[ClientSettings | None], Clients]  # `Server.as_client`


def make_server(
    group: str,
    settings: Settings,
    cohort: DrawnCohort,
    start: Tensor,
    state: Named,
    make_client: MakeClient | None,
) -> Server:
    return Server(
        round=cohort.round,
        share=cohort.share,
        state=clone_tensors(state),
        start=start,
        ids=cohort.ids.tolist(),
        shares=torch.tensor(cohort.shares).to(start),
        rng=seeds.generator(settings.seed, f"{group} server", cohort.round),
        _make_client=make_client,
    )


def server_as_client(trainer: ChunkTrainer, state: State, round: int) -> MakeClient | None:
    """Return a function that makes the server a client with its own rows, or None without rows."""
    rows = trainer.plan.data.server
    if rows is None:
        return None

    def make_client(config: ClientSettings | None) -> Clients:
        settings = trainer.plan.settings
        settings = replace(settings, client=config or settings.client)
        plan = replace(trainer.plan, settings=settings, why_no_subspace="the server's rows")
        no_local_parameters = LocalParameters(plan.network.module, ())
        own_trainer = ChunkTrainer(plan, Algorithm(), trainer.task, no_local_parameters)
        work = ChunkWork(round, [len(plan.data.sizes)], np.array([len(rows)]))
        return own_trainer.make_clients(state, work, rows.take(np.arange(len(rows))))

    return make_client


def optimizer_step(
    config: ServerSettings, theta: Tensor, delta: Tensor, state: Named
) -> tuple[Tensor, Named]:
    """Return the new weights and optimiser state, and leave the old ones unchanged.

    The rules are those of Reddi et al., Adaptive Federated Optimization, ICLR 2021.
    """

    def previous(name: str) -> Tensor:
        return state[name] if name in state else torch.zeros_like(theta)

    lr, beta, beta2 = config.lr, config.momentum, config.beta2
    if config.optimizer == "sgd":
        m = delta.add(previous("m"), alpha=beta) if beta else delta
        step = delta.add(m, alpha=beta) if config.nesterov else m
        return theta.add(step, alpha=-lr), {"m": m} if beta else {}

    v = previous("v")
    if config.optimizer == "adagrad":
        m, new = delta, {"v": v.addcmul(delta, delta)}
    else:
        m, square = previous("m").lerp(delta, 1 - beta), delta.square()
        if config.optimizer == "adam":
            new = {"m": m, "v": v.lerp(square, 1 - beta2)}
        else:
            new = {"m": m, "v": v.addcmul(square, (v - square).sign_(), value=beta2 - 1)}
        if config.bias_correction:
            # Keras corrects the rate like this. torch.optim.Adam's ε is this ε / √(1 − β₂ᵗ).
            t = int(state.get("steps", 0)) + 1
            lr = lr * (1 - beta2**t) ** 0.5 / (1 - beta**t)
            new["steps"] = torch.tensor(t)
    return theta.addcdiv(m, new["v"].sqrt().add_(config.epsilon), value=-lr), new
