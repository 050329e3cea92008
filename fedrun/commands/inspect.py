"""fedrun inspect: the data, the split, the model and the cost, with no training kept."""

import resource
import sys
import time
from pathlib import Path

import numpy as np
from scipy.stats import entropy

from fedrun.analysis import figures, observer_for
from fedrun.config.compose import Composed
from fedrun.engine.machine import hardware
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.setup import Engine, Experiment
from fedrun.runs import describe
from fedrun.runs.folder import shown
from fedrun.runs.storage import writing
from fedrun.support import console

_SAMPLE_FLOPS = 3e10  # about half a second of one core


def inspect(composed: Composed) -> None:
    settings = composed.settings
    allowance = hardware.allowance(settings)
    experiment = Experiment(settings)
    data, workers = experiment.data, experiment.workers(allowance)
    observer = observer_for(settings, data, experiment.network.module)
    experiment.check_memory(allowance, workers)
    # One worker's part of the machine is timed, and the others are taken to keep pace with it.
    with experiment.engine(allowance, Ranks(local_size=workers), None) as engine:
        placement = engine.placement | {"workers": workers}
        console.fields(describe.header(experiment, placement) | observer.header)
        for warning in describe.warnings(experiment, composed.overrides):
            console.warn(warning)
        counts = figures.label_counts(data)
        console.fields({"sizes": _sizes(data.sizes), "skew": _skew(counts, len(data.sizes))})
        console.fields(_costs(experiment, engine, workers))

    name = f"{settings.data.name}_{data.partition.name}_{data.fingerprints['partition'][:6]}.png"
    path = Path(composed.folder or "outputs/inspect", name).resolve()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figures.partition(data, counts).savefig(path)
    console.fields({"heat map": shown(path)})


def _sizes(sizes: np.ndarray) -> str:
    low, median, high = np.quantile(sizes, [0.1, 0.5, 0.9])
    return f"mean {sizes.mean():,.1f}, median {median:,.0f}, 10% to 90%: {low:,.0f} to {high:,.0f}"


def _skew(counts: np.ndarray, clients: int) -> str:
    counts = counts[counts.sum(1) > 0]
    pooled = counts.sum(0) / counts.sum()
    distance = np.abs(counts / counts.sum(1, keepdims=True) - pooled).sum(1).mean() / 2
    return (
        f"a client has {np.median((counts > 0).sum(1)):.0f} of {counts.shape[1]} labels (median); "
        f"entropy {entropy(counts, base=2, axis=1).mean():.2f} bits against "
        f"{entropy(pooled, base=2):.2f} pooled; distance from the pooled shares {distance:.2f}"
        + f" (from {len(counts)} clients)"
        * (len(counts) < clients)
    )


def _costs(experiment: Experiment, engine: Engine, workers: int) -> dict[str, str]:
    settings, state = experiment.settings, engine.state
    model = experiment.vector_bytes + sum(buffer.nbytes for buffer in state.buffers.values())
    each_way = model + len(experiment.algorithm.server_state) * experiment.vector_bytes
    training = _round_seconds(experiment, engine) / min(workers, experiment.cohort)
    evaluating = engine.evaluator.estimated_seconds(state) / workers
    total = settings.rounds * (training + evaluating / settings.eval.every)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    plan, typical = engine.trainer.plan, int(np.median(experiment.data.sizes))
    chunk = min(experiment.cohort, plan.at_once(typical)) * plan.bytes_per_client(typical)[1]
    on_gpu = state.weights.is_cuda
    host = workers * (peak + experiment.client_state_bytes + chunk * (not on_gpu))
    return {
        "traffic": f"the model is {console.size(model)}; a round sends "
        f"{console.size(experiment.cohort * each_way)} down and as much up",
        "time": f"about {console.duration(training)} to train a round and "
        f"{console.duration(evaluating)} to evaluate; {console.duration(total)} in all",
        "memory": f"about {console.size(host)}" + f", and {console.size(chunk)} per GPU" * on_gpu,
    }


def _round_seconds(experiment: Experiment, engine: Engine) -> float:
    """Time a small round whole. Of a large one, time a few steps of one chunk and scale them."""
    trainer, state, data = engine.trainer, engine.state, experiment.data
    cohort = experiment.draw_cohort(1)
    is_small = experiment.network.is_linear or experiment.flops_per_round <= _SAMPLE_FLOPS
    chunk = next(trainer.plan.chunks(sorted(cohort, key=lambda client: -data.sizes[client])))
    batch = experiment.settings.client.batch_size
    sizes = (
        np.minimum(data.sizes[chunk], 2 * batch) if isinstance(batch, int) else data.sizes[chunk]
    )
    starts = data.sizes[chunk].cumsum() - data.sizes[chunk]
    rows = np.concatenate(
        [start + np.arange(size) for start, size in zip(starts, sizes, strict=True)]
    )
    for _ in range(2):  # The first pass warms up.
        began, scale = time.perf_counter(), 1.0
        if is_small:
            trainer.train(state, cohort)
        else:
            clients, _update = trainer.train_chunk(
                state, chunk, data.of_clients(chunk).take(rows), sizes
            )
            clients.loss.item()  # waits for the device
            scale = experiment.examples_per_round / max(clients.batches.examples, 1)
    return (time.perf_counter() - began) * scale
