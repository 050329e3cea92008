"""`fedrun inspect` describes a run's data, partition, model and cost without starting the run."""

import resource
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import entropy

from fedrun.analysis import figures, observer_for
from fedrun.analysis.repeats import count_repeats
from fedrun.config.composed import Composed
from fedrun.contracts.participation import Cohort
from fedrun.data.examples import FileFormat, evenly_spaced
from fedrun.data.federated import FederatedData
from fedrun.engine.local.batches import ChunkWork
from fedrun.engine.machine import hardware, process
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.setup.engine import Engine, start_engine
from fedrun.engine.setup.experiment import Experiment
from fedrun.runs import describe
from fedrun.runs.folder import Job, format_path
from fedrun.runs.storage import writing
from fedrun.support import console, drawing

_SAMPLE_FLOPS = 3e10  # about half a second of one core
_MAX_COLUMNS = 100


@process.restore_global_state()
@process.explain_out_of_memory()
def inspect(composed: Composed) -> None:
    settings = composed.settings
    resources = hardware.find_resources(settings)
    experiment = Experiment(settings)
    data, workers = experiment.data, experiment.needs.workers(resources)
    observer = observer_for(experiment)
    experiment.needs.check_memory(resources, workers)
    # One worker is timed on its share of the machine. The others are assumed to be as fast.
    with start_engine(experiment, resources, Ranks(local_size=workers), None) as engine:
        shared = replace(engine, placement=engine.placement | {"workers": workers})
        job = Job(Path(), settings, composed.overrides, Path.cwd())
        observer.start(engine)
        describe.print_header(experiment, shared, observer, job)
        console.fields({"path": engine.placement["path"]})
        low, median, high = np.quantile(data.sizes, [0.1, 0.5, 0.9])
        averages = f"mean {data.sizes.mean():,.1f}, median {median:,.0f}"
        console.fields({"sizes": f"{averages}, 10% to 90%: {low:,.0f} to {high:,.0f}"})
        counts = figures.label_counts(data)
        if counts.shape[1] > 1:
            console.fields({"skew": _format_skew(counts, len(data.sizes))})
        if data.held_out:
            console.fields({"repeats": _format_repeats(data)})
        console.fields(_estimate_costs(experiment, engine, workers))
    _show_columns(data.preparation.file_format)

    name = f"{settings.data.name}_{data.partition.name}_{data.fingerprints['partition'][:6]}.png"
    path = Path(composed.folder or "outputs/inspect", name).resolve()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(figures.plot_partition(data, counts), path)
    console.fields({"heat map": format_path(path)})


def _show_columns(file_format: FileFormat) -> None:
    """Print how each column was read. In a wide table, skip the later columns that are ordinary."""
    columns, features = file_format.columns, file_format.features or []
    if not columns:
        return
    categories = Counter(feature["column"] for feature in features if feature["value"])
    rows = [("column", "read as", "missing", "")]
    for position, (name, column) in enumerate(columns.items()):
        kind = column["kind"]
        if (
            position < _MAX_COLUMNS
            or kind not in ("number", "category", "date")
            or "note" in column
        ):
            read_as = f"{categories[name]} categories" if kind == "category" else kind
            form = f" ({column['form']})" if column.get("form") else ""
            missing = f"{100 * column['missing']:.3g}%" if column.get("missing") else ""
            rows.append((name[:40], read_as + form, missing, column.get("note", "")))
    widths = [max(map(len, cells)) + 2 for cells in zip(*rows, strict=True)]
    lines = ("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    console.say("\n".join(["", *lines]))
    hidden = len(columns) + 1 - len(rows)
    console.say(f"and {hidden:,} more columns\n" if hidden else "")


def _format_repeats(data: FederatedData) -> str:
    counts = count_repeats(data)
    if counts is None:
        return "not counted, since the rows are read as they are needed"
    texts = [
        f"{count.same_inputs:,} of {count.rows:,} {name} rows also occur in training"
        + (f", {count.same_targets:,} of them with the same label" if count.same_inputs else "")
        for name, count in counts.items()
    ]
    return "; ".join(texts)


def _format_skew(counts: np.ndarray, clients: int) -> str:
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


def _estimate_costs(experiment: Experiment, engine: Engine, workers: int) -> dict[str, str]:
    settings, state, needs = experiment.settings, engine.state, experiment.needs
    model = sum(tensor.nbytes for tensor in [state.weights, *state.buffers.values()])
    training = _round_seconds(experiment, engine) / min(workers, needs.cohort)
    evaluating = engine.evaluator.estimated_seconds(state) / workers
    total = settings.rounds * (training + evaluating / settings.eval.every)

    unit = 1 if sys.platform == "darwin" else 1024
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if not needs.spills(hardware.find_resources(settings), workers):
        host += needs.client_state_bytes
    plan, typical = engine.runner.trainer.plan, int(np.median(experiment.data.sizes))
    chunk = min(needs.cohort, plan.clients_per_chunk(typical)) * plan.bytes_per_client(typical)[1]
    on_device = chunk + needs.gathered_bytes
    memory = console.size(workers * (host + on_device))
    if state.weights.is_cuda:
        memory = f"{console.size(workers * host)}, and {console.size(on_device)} per GPU"
    if needs.gathered_bytes:
        memory += f", of which {console.size(needs.gathered_bytes)} a worker for gathered updates"
    up, down = map(console.size, _bytes_per_round(experiment, engine))
    return {
        "traffic": f"the model is {console.size(model)}; a round sends {down} down and {up} up",
        "time": f"about {console.duration(training)} to train a round and "
        f"{console.duration(evaluating)} to evaluate; {console.duration(total)} in all",
        "memory": f"about {memory}",
    }


def _bytes_per_round(experiment: Experiment, engine: Engine) -> tuple[float, float]:
    """Measure the bytes sent up and down, in a round where each client takes one step."""
    size, state = experiment.sampler.cohort, replace(engine.state, traffic=(0, 0))
    asked = engine.runner.draw(state).reported_losses
    cohort = Cohort(np.arange(size), steps=np.ones(size), contacted=max(size, asked))
    accepted = replace(experiment.sampler.accept(state, cohort), reported_losses=asked)
    state, _ = engine.runner.run(state, accepted)
    return state.traffic if state.traffic and not experiment.algorithm.pools_clients else (0, 0)


def _round_seconds(experiment: Experiment, engine: Engine) -> float:
    """Time a whole round if it is small. Otherwise time a few steps, and extrapolate."""
    is_small = experiment.needs.is_linear or experiment.needs.flops_per_round <= _SAMPLE_FLOPS
    for _ in range(2):  # The first pass warms up.
        began = time.perf_counter()
        scale = 1.0
        if is_small:
            engine.runner.run(engine.state, engine.runner.draw(engine.state))
        else:
            scale = experiment.needs.examples_per_round / _train_a_little(experiment, engine)
    return (time.perf_counter() - began) * scale


def _train_a_little(experiment: Experiment, engine: Engine) -> float:
    data, trainer, config = experiment.data, engine.runner.trainer, experiment.settings.client
    cohort = evenly_spaced(len(data.sizes), experiment.needs.cohort).tolist()
    ids = next(trainer.plan.chunks(sorted(cohort, key=lambda client: -data.sizes[client])))
    sizes = whole = data.sizes[ids]
    if isinstance(config.batch_size, int):
        sizes = np.minimum(whole, 2 * config.batch_size)
    starts = whole.cumsum() - whole
    rows = np.concatenate([at + np.arange(size) for at, size in zip(starts, sizes, strict=True)])
    chunk = trainer.train(engine.state, ChunkWork(1, ids, sizes), data.examples_of(ids).take(rows))
    chunk.loss.item()  # This waits until the device has finished.
    return max(chunk.examples, 1)
