"""Interpret tags, which are the names under which metrics are logged, such as `test/loss`."""

import re
from collections.abc import Mapping
from typing import Any

Metrics = dict[str, float]  # by tag
MetricsRow = dict[str, Any]  # "round", and that round's value of each tag
History = list[MetricsRow]

# The tags that summarise a run, from the most general to the most specific.
HEADLINES = (
    "train/loss",
    "posterior/loss",
    "test/loss",
    "test/perplexity",
    "test/macro_f1",
    "test/dice",
    "test/c_index",
    "optimum/distance",
    "ntk/error",
)

_ABBREVIATIONS = {
    **dict.fromkeys(["acc", "accuracy"], "accuracy"),
    **dict.fromkeys(["f1", "macro-f1", "macro_f1"], "macro_f1"),
    **dict.fromkeys(["auc", "auroc"], "auroc"),
}

UNSEEN = "unseen"  # the split that holds the rows of data.test_clients
SERVER = "server"  # the split that the server may train on; it is never scored

# The first words of the tags that fedrun logs. A split of the user's data cannot take such a name.
RESERVED_PREFIXES = """aggregate async attack clients cohort comm compress fedexp fedpa final gossip
    ifca ntk optimum partition personal posterior privacy round time unseen update""".split()  # noqa: SIM905


def personal_tag(tag: str) -> str:
    return re.sub(r"^test/|^(?=val/)", "personal/", tag)


def unseen_tag(tag: str) -> str:
    return re.sub(r"^test/", f"{UNSEEN}/", tag)


def metric_of(tag: str) -> str:
    """Return the tag without the prefixes that name its split, so `test/loss` gives `loss`."""
    return re.sub(r"^((test|val|final|personal|posterior|unseen)/)+", "", tag)


def is_personal(tag: str) -> bool:
    return "personal" in tag.split("/")[:2]


def last_part(tag: str) -> str:
    return tag.rpartition("/")[2]


def full_metric_name(name: str) -> str:
    """Return the metric that a usual abbreviation or spelling stands for, or else the name."""
    return _ABBREVIATIONS.get(name.lower(), name)


def validation_form(name: str) -> str:
    """Return the validation tag that a short name stands for. A whole tag stays as it is."""
    return name if "/" in name else f"val/{full_metric_name(name)}"


def lower_is_better(tag: str, directions: Mapping[str, str]) -> bool:
    """Look up the tag or its metric in the declared `directions`, or else guess from its name."""
    metric = re.sub(r"^client_(mean|median|worst_tenth)_", "", metric_of(tag))
    tag = re.sub(r"^clients/([^/]+)/.*", r"\1", tag)  # A client's name must not count.
    if declared := directions.get(tag) or directions.get(metric):
        return declared == "lower"
    if re.search(r"[/_](accuracy|f1|auroc|auprc|dice|iou|c_index)$", tag):
        return False  # The name of a user's split, such as "drift", must not count.
    if re.search(r"(^|/)(ece|brier)$", tag):
        return True
    pattern = r"loss|perplexity|error|distance|disagreement|rmse|norm|drift|bound|forecast|_s$"
    return bool(re.search(pattern, tag))


def is_cost(tag: str) -> bool:
    """Return whether the tag is a cumulative cost: bytes sent, privacy ε or simulated time."""
    return tag.startswith(("comm/", "privacy/epsilon", "async/clock"))


def format_label(tag: str) -> str:
    """Return a tag, or the key of a setting, as a readable label for an axis or a table column."""
    special = {
        "algo": "method",
        "partition.alpha": "α",
        "partition.clients": "clients",
        "privacy.epsilon": "ε",
        "client.lr": "client learning rate",
        "server.lr": "server learning rate",
        "client.epochs": "local epochs",
        "optimum/distance": "distance to the optimum",
        "ntk/error": "squared training error",
        "comm/up_bytes": "bytes sent by clients",
        "comm/down_bytes": "bytes sent to clients",
        "privacy/epsilon": "ε",
        "async/clock": "simulated time",
    }
    tag = re.sub(r"\b(auroc|auprc|ece|rmse)\b", lambda match: match[0].upper(), tag)
    return special.get(tag) or re.sub(r"[/_]|\.(?=\D)", " ", tag.replace("_f1", "-F1"))
