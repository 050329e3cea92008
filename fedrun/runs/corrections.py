"""Which of the second release's faults affect a stored run. CHANGELOG.md describes them.

They are told from the folder alone, so that `report` can name them without the data.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedrun.config import values
from fedrun.config.schema import Settings
from fedrun.runs.folder import PREPARATION, read_metrics
from fedrun.runs.storage import read_json
from fedrun.support import console

_CORRECTED_IN = 3  # the revision


def of_run(folder: Path, record: dict[str, Any]) -> list[str]:
    """With those that only the data or the model shows, if a resume has recorded them."""
    found = list(record.get("corrections", []))
    if record.get("began_in_revision", 1) < _CORRECTED_IN and record.get("round"):
        settings, typed = (
            values.parse(record["settings"]),
            {*map(values.key_of, record["overrides"])},
        )
        preparation = read_json(folder / PREPARATION) if (folder / PREPARATION).exists() else {}
        losses = [row["train/loss"] for row in read_metrics(folder)[0] if "train/loss" in row]
        found += _of_defaults(settings, typed, preparation, losses)
        found += _of_methods(settings, typed, record.get("clients") or settings.partition.clients)
        found += _of_privacy(settings, preparation)
        if settings.model.name == "pretrained":
            found += _of_pretrained(settings, preparation)
    return found


def announce(faults: list[str]) -> None:
    for fault in faults:
        console.notify(f"{sentence(fault)} Start it again under another name.")


def sentence(fault: str) -> str:
    return f"An earlier release began this run, and {fault}."


def _of_defaults(
    settings: Settings, typed: set[str], preparation: dict[str, Any], losses: list[float]
) -> Iterator[str]:
    task, labels = preparation.get("task"), preparation.get("labels") or []
    data, server, model = settings.data, settings.server, settings.model.name
    if losses and losses[-1] > 1e6 * max(min(losses), 1):
        yield "its loss blew up, and it was not marked as diverged"
    is_adaptive = server.optimizer != "sgd"
    if task == "regression" and is_adaptive and losses and losses[0] > 5:
        yield "its large targets were not standardised, which the server's optimiser needs"
    if "vocabulary" in preparation and "client.lr" not in typed:
        has_many_tags = task == "multilabel" and len(labels) >= 50 and model == "lr"
        if data.name != "stackoverflow" and not (data.name == "text" and has_many_tags):
            yield "the default client.lr did not suit its bag of words"
    is_deep = model not in ("lr", "logit", "pretrained", "custom")
    if is_deep and server.optimizer == "adagrad" and server.lr == 0.3 and "server.lr" not in typed:
        yield "the default server.lr did not suit hidden layers"
    are_numbers = task == "multiclass" and len(labels) > 20 and type(labels[-1]) is int
    if are_numbers and data.task == "auto" and labels[-1] > len(labels):
        yield f"its labels may be a quantity, and were taken as {len(labels)} classes"
    for name, column in preparation.get("columns", {}).items():
        if "looks like an id" in column.get("note", ""):
            yield f"it learnt from the column '{name}', which looks like an id"


def _of_methods(settings: Settings, typed: set[str], clients: int) -> Iterator[str]:
    algo, server, participation = settings.algo.name, settings.server, settings.participation
    is_past_burn_in = settings.rounds > (settings.burn_in_rounds or 0)
    is_regular = participation.name == "uniform" and not participation.dropout
    if algo == "fedep" and is_past_burn_in:
        yield "FedEP's download was counted twice"
        if server.momentum or not is_regular:
            yield "FedEP's factors did not follow the server, so it missed the optimum"
    if algo in ("fedep", "fedsep") and is_past_burn_in and settings.client.reduction == "sum":
        yield "algo.precision was not scaled to the summed loss"
    has_stragglers = participation.is_built_in and participation.stragglers
    if algo in ("fedpa", "fedep", "fedsep") and is_past_burn_in and has_stragglers:
        yield "epochs that stragglers never ran counted as samples"
    is_plain = (server.optimizer, server.lr, server.momentum) == ("sgd", 1, 0)
    if algo == "feddyn" and not is_plain and not {"server.lr", "server.momentum"} <= typed:
        yield "FedDyn took the recipe's server in place of its paper's"
    if participation.name == "fedbuff":
        yield "FedBuff's staleness weights were normalised away"
    if settings.compress.name == "qsgd":
        yield "QSGD had one norm for the whole vector, and its bytes were overcounted"
    if settings.aggregate.name in ("krum", "trimmed_mean"):
        faulty = settings.aggregate.faulty * settings.cohort_of(clients)
        if faulty and not math.floor(round(faulty, 9)):
            yield "the aggregator guarded against no update at all"


def _of_privacy(settings: Settings, preparation: dict[str, Any]) -> Iterator[str]:
    if settings.privacy.name != "gaussian":
        return
    learnt = {"features", "vocabulary", "unit_norm_centre", "trunk"} & preparation.keys()
    if learnt or "tokens" in preparation.get("tokenizer", {}):
        yield "its ε does not hold, since the data was prepared by all clients' rows"
    if settings.algo.name in ("fedep", "fedsep"):
        yield "its ε does not hold, since every update depends on all clients' sizes"
    yield "its ε is a Rényi bound, which is higher than need be"


def _of_pretrained(settings: Settings, preparation: dict[str, Any]) -> Iterator[str]:
    if "tokenizer" not in preparation or preparation["task"] == "next_token":
        return
    yield "its head read transformers' classifier, which need not be the model's own pooling"
    if settings.model.tune == "lora" and preparation["task"] == "multilabel":
        yield "LoRA's recipe did not learn rare tags"
