"""Placing an experiment on one rank: its device, threads, training path and first state."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fedrun.contracts.part import StatefulPart
from fedrun.contracts.stage import ChangedSplit
from fedrun.data.streaming.loader import BatchLoader, count_processes
from fedrun.engine import checks
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.plan import Plan, make_plan
from fedrun.engine.machine import hardware, process, spill
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.round.run import RoundRunner
from fedrun.engine.scoring.evaluator import Evaluator
from fedrun.engine.scoring.personal import ClientModels
from fedrun.engine.setup import trial
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.setup.path import choose_path
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import usercode

_FLOPS_PER_SECOND = {"cpu": 1e11, "cuda": 1e13}  # roughly, to compare training with reading


@dataclass(frozen=True)
class Engine:
    runner: RoundRunner
    evaluator: Evaluator
    personal: ClientModels
    state: State  # before the next round
    placement: dict[str, Any]  # the device, workers, threads and path, which all affect rounding
    facts: dict[str, dict[str, Any]]  # each stage's description of itself, by group


@contextmanager
def start_engine(
    experiment: Experiment, resources: hardware.Resources, ranks: Ranks, stored: dict | None
) -> Iterator[Engine]:
    """Set up this rank to continue from a checkpoint's state, or from round 0 if there is none."""
    settings, needs, algorithm = experiment.settings, experiment.needs, experiment.algorithm
    device, threads = resources.device(ranks.local_rank), settings.threads
    plan = _make_plan(experiment, resources.chunk_memory(device))
    if threads == "auto":
        flops = needs.examples_per_round * plan.flops_per_example
        threads = resources.threads(flops, ranks.local_size)
    if items := experiment.data.items:
        cores, per_round = (
            resources.cores // ranks.local_size,
            needs.examples_per_round / ranks.size,
        )
        seconds = items.seconds_per_item()
        if seconds < plan.flops_per_example / _FLOPS_PER_SECOND[device.type]:
            seconds = 0  # The model takes longer than the reading, and needs the cores.
        count = count_processes(settings.engine.loaders, seconds, per_round, cores)
        plan = replace(plan, loader=BatchLoader(items.reader, count))

    with process.torch_settings(device, settings.precision, threads), plan.loader or nullcontext():
        experiment.network.move_to(device)
        plan, why_not_traced = choose_path(
            experiment, replace(plan, threads=threads), partial(first_state, experiment, None)
        )
        store_tensor: spill.StoreTensor = spill.store_in_memory
        if needs.spills(resources, ranks.local_size):
            store_tensor = spill.DiskStore(needs.client_state_bytes)
        parts = algorithm, experiment.task, experiment.local_parameters
        stages, sampler = experiment.stages, experiment.sampler
        trainer = ChunkTrainer(
            plan,
            *parts,
            may_count_calls=not _declares(algorithm, "hooks_keep_nothing"),
            changers=_changers(experiment),
            private_stage=stages.by_group[stages.private[0]] if stages.private else None,
        )
        has_client_state = needs.bytes_per_client > 0
        runner = RoundRunner(
            trainer, stages, sampler, ranks, has_client_state, store_tensor, experiment.warn_once
        )
        personal = ClientModels(plan, *parts)
        evaluator = Evaluator(personal, experiment.owners, ranks, _changed_splits(experiment))
        placement = {
            "device": torch.cuda.get_device_name(device) if resources.gpus else "cpu",
            "workers": ranks.size,
            "threads": threads,
            "path": plan.describe(sampler.cohort)
            + (why_not_traced and f", not traced ({why_not_traced})"),
        }
        state = first_state(experiment, stored, store_tensor)
        facts = trial.describe_stages(stages, trainer, state)
        yield Engine(runner, evaluator, personal, state, placement, facts)


def _declares(part: object, attribute: str) -> bool:
    """Return whether the part's own class sets the flag, since an inherited flag may be wrong."""
    return attribute in vars(type(part)) and bool(getattr(part, attribute))


def _changers(experiment: Experiment) -> list[StatefulPart]:
    """Return the parts that change the training batches: the stages, and then the algorithm."""
    parts: list[StatefulPart] = [*experiment.stages.by_group.values(), experiment.algorithm]
    return [part for part in parts if overrides(part, StatefulPart, "change_batch")]


def _changed_splits(experiment: Experiment) -> dict[str, ChangedSplit]:
    stages = experiment.stages.by_group.values()
    splits = {name: split for stage in stages for name, split in stage.changed_splits().items()}
    if taken := splits.keys() & {*experiment.data.held_out, "train", "val", "personal", "final"}:
        raise UsageError(f"A stage's changed split is called '{min(taken)}'. Give it a new name.")
    return splits


def _make_plan(experiment: Experiment, memory: float) -> Plan:
    settings, data, network = experiment.settings, experiment.data, experiment.network
    algorithm, theta = experiment.algorithm, experiment.initial.weights
    has_state = algorithm.first_client_state(theta) or algorithm.first_server_state(theta)
    keeps_state = bool(has_state or experiment.local_parameters)
    subspace = _declares(algorithm, "subspace") and not algorithm.sums_by_group
    plan = make_plan(
        settings,
        data,
        network,
        experiment.task,
        experiment.trace,
        memory=memory,
        claims_subspace=subspace,
        keeps_state=keeps_state,
        changes_steps=bool(_changers(experiment) or experiment.stages.private),
    )
    return replace(plan, hides_sizes=experiment.hides_sizes)


def first_state(
    experiment: Experiment, stored: dict | None, store: spill.StoreTensor = spill.store_in_memory
) -> State:
    """Load the state onto the device, and add initial values for any that the parts still lack."""
    layout, inputs = experiment.network.layout, experiment.network.inputs
    stored = stored or experiment.initial.to_checkpoint(layout)
    state = State.from_checkpoint(stored, layout, inputs.device, inputs.dtype, store)
    usercode.seed_user_code(experiment.settings, "server state")
    theta = experiment.local_parameters.drop_local(state.weights)
    parts = {
        group: stage.first_server_state(theta.clone()) | state.parts.get(group, {})
        for group, stage in experiment.stages.by_group.items()
    }
    server = experiment.algorithm.first_server_state(state.weights.clone()) | state.server
    for tensors in [server, *parts.values()]:
        checks.check_only_tensors(tensors, "first_server_state")
    return replace(state, server=server, parts=state.parts | parts)
