"""Every built-in algorithm, with no rate typed, on ordinary data of each kind."""

import numpy as np
import ordinary_data
import pytest
from sklearn.metrics import f1_score
from support import NEED_CLASSES, NEEDED, simulate, slow, typed

from fedrun.config import catalog

ALGORITHMS = [name for name in catalog.built_in("algo") if name != "custom"]
NO_CLASSES = ordinary_data.correlated_features, ordinary_data.large_targets, ordinary_data.tags
TEXTS = ordinary_data.single_label_text, ordinary_data.tags
# These get all of the text recipe's rounds. The first three take plain steps in place of its
# Adagrad, and FedLC learns little from a client with few classes.
SLOW_ON_TEXT = ("qfedavg", "gossip", "heterofl", "fedlc")
# The recipe for text has 1,500 rounds, and the others have these.
SHORT = "rounds=100 eval.every=100 algo.burn_in_rounds=20"


def pooled_score(model, x, y, train, test):
    """The RMSE for numbers, and else the macro-F1."""
    predicted = model.fit(x[train], y[train]).predict(x[test])
    if y.dtype.kind == "f":
        return np.sqrt(np.mean((predicted - y[test]) ** 2))
    return f1_score(y[test], predicted, average="macro")


def assert_near_scikit_learn(kind, more):
    line, x, y, model = kind()
    run = simulate(f"{line} {SHORT} {more}")
    rows, last = run.experiment.data.source_rows, run.metrics[-1]
    pooled = pooled_score(model, x, y, rows["train"], rows["test"])
    # A client that shares nothing has only its own few rows to learn from.
    is_alone = not run.experiment.local_parameters.sent_size
    # IFCA's global model is only that of its largest cluster.
    has_global_model = not run.experiment.local_parameters and "algo=ifca" not in more
    split = "test" if has_global_model else "personal"
    if y.dtype.kind == "f":
        assert last[f"{split}/rmse"] < (2 if is_alone else 1.5) * pooled < 0.5 * y.std()
    else:
        assert last[f"{split}/macro_f1"] > pooled - (0.45 if is_alone else 0.1) > 0.45


def cases(algorithms, kinds):
    """`make test` gives each algorithm one of the kinds, in turn, and `make slow` the rest."""
    for row, kind in enumerate(kinds):
        for column, algo in enumerate(algorithms):
            if not (algo in NEED_CLASSES and kind in NO_CLASSES):
                is_chosen = (row + column) % (3 * len(kinds)) == 0
                is_slow = not is_chosen or (algo in SLOW_ON_TEXT and kind in TEXTS)
                yield slow(kind, algo) if is_slow else (kind, algo)


def with_rounds(kind, algo):
    if algo in SLOW_ON_TEXT and kind in TEXTS:
        return f"algo={algo} rounds=1500 eval.every=1500"
    # On pooled rows a round is one epoch, where the others' clients take five.
    return f"algo={algo} rounds={200 if algo == 'centralized' else 100}"


ON_ANY_MODEL = [algo for algo in ALGORITHMS if algo not in NEEDED]


@pytest.mark.parametrize(("kind", "algo"), list(cases(ON_ANY_MODEL, ordinary_data.KINDS)))
def test_it_comes_near_a_pooled_model(kind, algo):
    assert_near_scikit_learn(kind, with_rounds(kind, algo))


# A narrow hidden layer under a fixed head, or beside few rows, cannot learn many tags.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "algo"),
    list(
        cases(
            ["fedrep", "fedbabu", "fedproto", "heterofl"],
            [kind for kind in ordinary_data.KINDS if kind is not ordinary_data.tags],
        )
    ),
)
def test_a_method_that_needs_hidden_layers_learns_with_a_small_one(kind, algo):
    line, _, y, _ = kind()
    last = simulate(f"{line} {SHORT} {with_rounds(kind, algo)} {typed(NEEDED[algo])}").metrics[-1]
    split = "test" if algo == "heterofl" else "personal"
    if y.dtype.kind == "f":
        assert last[f"{split}/rmse"] < 0.25 * y.std()
    else:
        assert last[f"{split}/macro_f1"] > 0.75


@pytest.mark.parametrize(
    ("kind", "algo"),
    [
        (ordinary_data.large_targets, "fedadam"),
        (ordinary_data.large_targets, "fedadagrad"),
        (ordinary_data.single_label_text, "fedavg"),
    ],
)
def test_so_does_a_model_with_hidden_layers(kind, algo):
    assert_near_scikit_learn(kind, f"algo={algo} model=mlp model.width=64")
