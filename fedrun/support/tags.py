"""The names under which metrics are logged."""

import re
from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]  # "round", and that round's value of each tag
History = list[Row]

# The tags that sum a run up, from the most general to the most telling.
HEADLINES = (
    "train/loss",
    "test/loss",
    "test/perplexity",
    "test/macro_f1",
    "optimum/distance",
    "ntk/error",
)


def personal_twin(tag: str) -> str:
    """The tag of the same score under the clients' own models."""
    return re.sub(r"^test/|^(?=val/)", "personal/", tag)


def metric_of(tag: str) -> str:
    """Without the split that it was measured on."""
    return re.sub(r"^((test|val|final|personal|unseen)/)+", "", tag)


def lower_is_better(tag: str, directions: Mapping[str, str]) -> bool:
    """As a part has declared for the tag or for its metric, or else by its name."""
    metric = re.sub(r"^client_(mean|median|worst_tenth)_", "", metric_of(tag))
    tag = re.sub(r"^clients/([^/]+)/.*", r"\1", tag)  # A client's name says nothing.
    if declared := directions.get(tag) or directions.get(metric):
        return declared == "lower"
    return bool(
        re.search(r"loss|perplexity|error|distance|rmse|norm|drift|bound|forecast|_s$", tag)
    )


def is_cost(tag: str) -> bool:
    """A running total: it rises to a target, yet the less the better."""
    return tag.startswith(("comm/", "privacy/epsilon", "async/clock"))


def in_words(tag: str) -> str:
    """For an axis or a column of a paper. It takes a setting's key too."""
    special = {
        "algo": "method",
        "optimum/distance": "distance to the optimum",
        "ntk/error": "squared training error",
        "comm/up_bytes": "bytes sent by clients",
        "comm/down_bytes": "bytes sent to clients",
        "privacy/epsilon": "ε",
        "async/clock": "simulated time",
    }
    tag = re.sub(r"\bau(roc|prc)\b", lambda match: match[0].upper(), tag)
    return special.get(tag) or re.sub(r"[/_]|\.(?=\D)", " ", tag.replace("_f1", "-F1"))
