"""Settings turned into things: the data, the model and the algorithm, then an engine for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fedrun.algorithms import build_algorithm
from fedrun.config.schema import Settings
from fedrun.data import load_data
from fedrun.engine.cohort import Trainer
from fedrun.engine.evaluator import Evaluator
from fedrun.engine.local.batches import batch_rows
from fedrun.engine.machine import hardware
from fedrun.engine.machine.hardware import Allowance
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.network.network import Network
from fedrun.engine.plan import Plan, why_dense
from fedrun.engine.state import State
from fedrun.engine.trial import try_batching
from fedrun.errors import UsageError
from fedrun.models import build_model
from fedrun.parts import usercode
from fedrun.support import console, seeds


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
        wanted = self.clients if settings.cohort == "all" else settings.cohort
        self.cohort = min(wanted, self.clients)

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
        # A linear model's round is too short to repay the reduction and a server step in each.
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
                initial = State(0, network.initial.weights.to(device), buffers, server=zeros)
                try_batching(plan, self.algorithm, initial)
            placement = {
                "device": torch.cuda.get_device_name(device) if allowance.gpus else "cpu",
                "workers": ranks.size,
                "threads": threads,
                "path": plan.describe(self.cohort),
            }
            yield Engine(trainer, Evaluator(settings, self.data, network, ranks), state, placement)
