"""fedrun inspect: the data, the split, the model and the cost, with no training kept."""

import resource
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import entropy

from fedrun.analysis import figures, observer_for
from fedrun.config.composed import Composed
from fedrun.contracts.participation import Cohort
from fedrun.data.examples import evenly_spaced
from fedrun.engine.local.batches import Work
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.round.step import server_step
from fedrun.engine.setup.experiment import Engine, Experiment
from fedrun.runs import describe
from fedrun.runs.folder import Job, shown
from fedrun.runs.storage import writing
from fedrun.support import console, drawing

_SAMPLE_FLOPS = 3e10  # about half a second of one core
_MOST_COLUMNS = 100


@process.left_as_found()
@process.shortage_explained()
def inspect(composed: Composed) -> None:
    settings = composed.settings
    allowance = hardware.allowance(settings)
    experiment = Experiment(settings)
    data, workers = experiment.data, experiment.needs.workers(allowance)
    observer = observer_for(settings, data, experiment.network.module)
    experiment.needs.check_memory(allowance, workers)
    # One worker's part of the machine is timed, and the others are taken to keep pace with it.
    with experiment.engine(allowance, Ranks(local_size=workers), None) as engine:
        shared = replace(engine, placement=engine.placement | {"workers": workers})
        job = Job(Path(), settings, composed.overrides, Path.cwd())
        describe.introduce(experiment, shared, observer, job)
        counts = figures.label_counts(data)
        console.fields({"sizes": _sizes(data.sizes), "skew": _skew(counts, len(data.sizes))})
        console.fields(_costs(experiment, engine, workers))
    _show_columns(data.preparation)

    name = f"{settings.data.name}_{data.partition.name}_{data.fingerprints['partition'][:6]}.png"
    path = Path(composed.folder or "outputs/inspect", name).resolve()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(figures.partition(data, counts), path)
    console.fields({"heat map": shown(path)})


def _show_columns(preparation: dict[str, Any]) -> None:
    """Of a wide table, the first columns and those that need a look."""
    columns = preparation.get("columns", {})
    features = Counter(own["column"] for own in preparation.get("features", []) if own["value"])
    rows = [("column", "read as", "missing", "")]
    for place, (name, own) in enumerate(columns.items()):
        if place < _MOST_COLUMNS or own["kind"] in ("label", "client") or "note" in own:
            kind = f"{features[name]} categories" if own["kind"] == "category" else own["kind"]
            form = f" ({own['form']})" if own.get("form") else ""
            missing = f"{100 * own['missing']:.3g}%" if own.get("missing") else ""
            rows.append((name[:40], kind + form, missing, own.get("note", "")))
    if columns:
        widths = [max(len(row[place]) for row in rows) + 2 for place in range(4)]
        lines = ("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        console.say("\n".join(["", *lines]))
        hidden = len(columns) + 1 - len(rows)
        console.say(f"and {hidden:,} more columns\n" if hidden else "")


def _sizes(sizes: np.ndarray) -> str:
    low, median, high = np.quantile(sizes, [0.1, 0.5, 0.9])
    return f"mean {sizes.mean():,.1f}, median {median:,.0f}, 10% to 90%: {low:,.0f} to {high:,.0f}"


def _skew(counts: np.ndarray, clients: int) -> str:
    counts = counts[counts.sum(1) > 0]
    pooled = counts.sum(0) / counts.sum()
    distance = np.abs(counts / counts.sum(1, keepdims=True) - pooled).sum(1).mean() / 2
    sampled = f" (from {len(counts)} clients)" if len(counts) < clients else ""
    return (
        f"a client has {np.median((counts > 0).sum(1)):.0f} of {counts.shape[1]} labels (median); "
        f"entropy {entropy(counts, base=2, axis=1).mean():.2f} bits against "
        f"{entropy(pooled, base=2):.2f} pooled; distance from the pooled shares {distance:.2f}"
        f"{sampled}"
    )


def _costs(experiment: Experiment, engine: Engine, workers: int) -> dict[str, str]:
    settings, state, needs = experiment.settings, engine.state, experiment.needs
    model = sum(own.nbytes for own in [state.weights, *state.buffers.values()])
    training = _round_seconds(experiment, engine) / min(workers, needs.cohort)
    evaluating = engine.evaluator.estimated_seconds(state) / workers
    total = settings.rounds * (training + evaluating / settings.eval.every)

    unit = 1 if sys.platform == "darwin" else 1024
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    host += needs.client_state_bytes * (not needs.spills(hardware.allowance(settings), workers))
    plan, typical = engine.trainer.chunks.plan, int(np.median(experiment.data.sizes))
    chunk = min(needs.cohort, plan.at_once(typical)) * plan.bytes_per_client(typical)[1]
    on_device = chunk + needs.gathered_bytes
    memory = console.size(workers * (host + on_device))
    if state.weights.is_cuda:
        memory = f"{console.size(workers * host)}, and {console.size(on_device)} per GPU"
    if needs.gathered_bytes:
        memory += f", of which {console.size(needs.gathered_bytes)} a worker for gathered updates"
    up, down = (console.size(needs.cohort * own) for own in _bytes_per_client(experiment, engine))
    return {
        "traffic": f"the model is {console.size(model)}; a round sends {down} down and {up} up",
        "time": f"about {console.duration(training)} to train a round and "
        f"{console.duration(evaluating)} to evaluate; {console.duration(total)} in all",
        "memory": f"about {memory}",
    }


def _bytes_per_client(experiment: Experiment, engine: Engine) -> tuple[float, float]:
    """Up and down, from a round in which the smallest client alone takes one step."""
    cohort = Cohort([experiment.data.sizes.argmin()], steps=[1])
    members = experiment.sampler.members(engine.state, cohort)
    trained = engine.trainer.train(engine.state, members)
    state, _ = server_step(experiment, replace(engine.state, traffic=(0, 0)), members, trained)
    return state.traffic if state.traffic and not experiment.algorithm.pools_clients else (0, 0)


def _round_seconds(experiment: Experiment, engine: Engine) -> float:
    """Time a small round whole. Of a large one, time a few steps of one chunk and scale them."""
    is_small = experiment.network.is_linear or experiment.needs.flops_per_round <= _SAMPLE_FLOPS
    for _ in range(2):  # The first pass warms up.
        began, scale = time.perf_counter(), 1.0
        if is_small:
            engine.trainer.train(engine.state, experiment.sampler.draw(engine.state))
        else:
            scale = experiment.needs.examples_per_round / _train_a_little(experiment, engine)
    return (time.perf_counter() - began) * scale


def _train_a_little(experiment: Experiment, engine: Engine) -> float:
    """Two batches each for one chunk of clients. Returns how many rows that trained on."""
    data, trainer, config = experiment.data, engine.trainer.chunks, experiment.settings.client
    cohort = evenly_spaced(len(data.sizes), experiment.needs.cohort).tolist()
    ids = next(trainer.plan.chunks(sorted(cohort, key=lambda client: -data.sizes[client])))
    sizes = whole = data.sizes[ids]
    if isinstance(config.batch_size, int):
        sizes = np.minimum(whole, 2 * config.batch_size)
    starts = whole.cumsum() - whole
    rows = np.concatenate([at + np.arange(size) for at, size in zip(starts, sizes, strict=True)])
    chunk = trainer.train(engine.state, Work(1, ids, sizes), data.of_clients(ids).take(rows))
    chunk.loss.item()  # waits for the device
    return max(chunk.examples, 1)
