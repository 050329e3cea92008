"""Settings turned into things: the data, the model and the algorithm, then an engine for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedrun import console, seeds, usercode
from fedrun.algorithms import build_algorithm
from fedrun.config import values
from fedrun.config.schema import Client, Settings
from fedrun.data import load_data, partition
from fedrun.data.examples import FederatedData
from fedrun.engine import hardware
from fedrun.engine.batches import batch_rows
from fedrun.engine.evaluator import Evaluator
from fedrun.engine.hardware import Allowance
from fedrun.engine.network import Network
from fedrun.engine.plan import Plan, why_dense
from fedrun.engine.ranks import Ranks
from fedrun.engine.state import State
from fedrun.engine.trainer import Trainer
from fedrun.engine.trial import try_batching
from fedrun.errors import UsageError
from fedrun.models import build_model


@dataclass(frozen=True)
class Engine:
    trainer: Trainer
    evaluator: Evaluator
    state: State  # to start from
    placement: dict[str, Any]  # what rounding depends on


class Experiment:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        usercode.forget()
        seeds.seed_globally(settings.data_seed, "import")
        self.algorithm = build_algorithm(settings.algo)
        self.warnings = self.algorithm.check(settings) or []
        if settings.model.name == "custom":  # A mistyped name should not wait for the data.
            usercode.load(str(settings.model._target_), "model._target_")
        self.data = load_data(settings)
        seeds.seed_globally(settings.seed, "model")
        module = build_model(settings.model, self.data.input_shape, self.data.outputs)
        self.network = Network(module, self.data, settings.precision)
        if settings.model.name != "custom":
            self.network.watch_wide_layers()
        self.clients = len(self.data.sizes)
        self.cohort = (
            self.clients if settings.cohort == "all" else min(settings.cohort, self.clients)
        )

        if settings.data.name == "text" and self.network.is_linear:
            self.warnings += _oversized_step(settings.client, self.data)

    def draw_cohort(self, round: int) -> list[int]:
        rng = seeds.generator(self.settings.seed, "cohort", round)
        return rng.choice(self.clients, self.cohort, replace=False).tolist()

    @cached_property
    def examples_per_round(self) -> float:
        config, size = self.settings.client, float(self.data.sizes.mean())
        if config.steps_per_epoch:
            size = config.steps_per_epoch * batch_rows(config.batch_size, round(size))
        return self.cohort * config.epochs * size

    @cached_property
    def flops_per_round(self) -> float:
        return self.examples_per_round * self.network.cost.flops

    @property
    def vector_bytes(self) -> int:
        return self.network.initial.weights.nbytes

    @property
    def client_state_bytes(self) -> int:
        """The most that the algorithm's state per client can grow to, in each process."""
        seen = min(self.clients, self.settings.rounds * self.cohort)
        return seen * len(self.algorithm.client_state) * self.vector_bytes

    def workers(self, allowance: Allowance) -> int:
        in_script = any(target.startswith("__main__.") for target in self.settings.targets)
        if isinstance(self.settings.workers, int):
            if in_script and self.settings.workers > 1:
                raise UsageError("Workers cannot import code from __main__. Move it into a module.")
            allowance.device(self.settings.workers - 1)
            return self.settings.workers
        # A linear model's round is mostly the dense server step, which every worker would repeat.
        if in_script or self.network.is_linear:
            return 1
        most = allowance.memory // 2 // max(self.client_state_bytes, 1)
        return max(1, int(min(most, allowance.workers(self.flops_per_round, self.cohort))))

    def check_memory(self, allowance: Allowance, processes: int) -> None:
        if self.client_state_bytes * processes > allowance.memory / 2:
            raise UsageError(
                f"algo={self.settings.algo.name} keeps state for each client that it has seen: up "
                f"to {console.size(self.client_state_bytes)} in each of {processes} processes, "
                f"more than half of the {console.size(allowance.memory)} of memory. "
                "Use fewer clients, rounds or workers, or a smaller model."
            )

    @contextmanager
    def engine(self, allowance: Allowance, ranks: Ranks, stored: dict | None) -> Iterator[Engine]:
        """Set this rank up to go on from a `State.stored`, or from the start."""
        settings, network = self.settings, self.network
        device, threads = allowance.device(ranks.local_rank), settings.threads
        if threads == "auto":
            threads = allowance.threads(self.flops_per_round, ranks.local_size)
        with hardware.configured(device, settings.precision, threads):
            network.move_to(device)
            stored = stored or network.initial.stored(network.layout)
            state = State.restored(stored, network.layout, device, network.inputs.dtype)
            zeros = {name: torch.zeros_like(state.weights) for name in self.algorithm.server_state}
            state = replace(state, server=zeros | state.server)

            reason = why_dense(settings, self.data, network, self.algorithm)
            plan = Plan(settings, self.data, network, allowance.chunk_memory(device), reason)
            plan.padded = not network.has_batch_norm
            if network.has_unused and settings.client.weight_decay:
                plan.why_alone = "a parameter without a gradient must not decay"
            trainer = Trainer(plan, self.algorithm, ranks)
            if "custom" in (settings.algo.name, settings.model.name):
                # From the initial state, so that a resumed run takes the same path.
                buffers = {name: own.to(device) for name, own in network.initial.buffers.items()}
                try_batching(
                    plan,
                    self.algorithm,
                    State(0, network.initial.weights.to(device), buffers, server=zeros),
                )
            placement = {
                "device": torch.cuda.get_device_name(device) if allowance.gpus else "cpu",
                "workers": ranks.size,
                "threads": threads,
                "path": plan.describe(self.cohort),
            }
            yield Engine(trainer, Evaluator(settings, self.data, network, ranks), state, placement)

    def header(self, engine: Engine) -> dict[str, str]:
        settings, data, where = self.settings, self.data, engine.placement
        counts = {"train": data.train, **data.held_out}
        model = settings.model
        noun = "classes" if data.task == "multiclass" else "tags"
        shrunk = isinstance(settings.cohort, int) and settings.cohort > self.cohort
        own = {k: v for k, v in values.used(settings).items() if k.startswith("algo.")}
        lines = {
            "data": settings.data.name
            + (f" ({data.remark}): " if data.remark else ": ")
            + ", ".join(f"{len(split):,} {name}" for name, split in counts.items())
            + f"; {data.task}"
            + (f", {data.outputs:,} {noun}" if data.labels else ""),
            "split": f"{partition.describe(data.partition)}; {self.clients:,} clients of "
            f"{np.min(data.sizes):,} to {np.max(data.sizes):,} examples",
            "model": f"{model._target_ if model.name == 'custom' else model.name}: "
            f"{self.network.layout.size:,} trained parameters, input {list(data.input_shape)}",
            "algorithm": " ".join([own.pop("algo.name"), *(f"{k[5:]}={v}" for k, v in own.items())])
            + f"; {settings.rounds:,} rounds, cohort {self.cohort:,}"
            + (f" (shrunk from {settings.cohort:,} to all clients)" if shrunk else "")
            + f", server {settings.server.optimizer}",
            "device": f"{where['device']}, {settings.precision}"
            + (
                " (lr stays in fp32)"
                if settings.precision == "bf16" and not self.network.bf16
                else ""
            )
            + f", workers={where['workers']}, threads={where['threads']}; {where['path']}",
        }
        if self.client_state_bytes:
            lines["state"] = (
                f"up to {console.size(self.client_state_bytes)} of client state per worker"
            )
        return lines


def _oversized_step(config: Client, data: FederatedData) -> list[str]:
    """The recipe for text has a step that suits a loss averaged over hundreds of tags."""
    rows = batch_rows(config.batch_size, int(data.sizes.max())) if config.reduction == "sum" else 1
    fitting = 10 * (data.outputs if data.task == "multilabel" else 1) / rows
    if config.lr <= 10 * fitting:
        return []
    return [
        f"client.lr={config.lr:g} suits hundreds of tags, and is likely far too large for this "
        f"task. Try client.lr={fitting:.2g}."
    ]
