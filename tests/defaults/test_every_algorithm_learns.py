"""Every built-in algorithm, with no rate typed, on ordinary data of each kind."""

import numpy as np
import ordinary_data
import pytest
from sklearn.metrics import f1_score
from support import NEED_CLASSES, NEEDED, simulate, slow, typed

from fedrun.config import catalog

ALGORITHMS = [name for name in catalog.built_in("algo") if name != "custom"]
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
    split = "personal" if run.experiment.local_parameters else "test"
    if y.dtype.kind == "f":
        assert last[f"{split}/rmse"] < (2 if is_alone else 1.5) * pooled < 0.5 * y.std()
    else:
        assert last[f"{split}/macro_f1"] > pooled - (0.45 if is_alone else 0.1) > 0.45


def cases():
    """`make test` gives each algorithm one of the kinds, in turn, and `make slow` the rest."""
    for row, kind in enumerate(ordinary_data.KINDS):
        for column, algo in enumerate(ALGORITHMS):
            if algo in NEED_CLASSES and kind in (ordinary_data.large_targets, ordinary_data.tags):
                continue
            yield slow(kind, algo) if (row + column) % len(ordinary_data.KINDS) else (kind, algo)


@pytest.mark.parametrize(("kind", "algo"), list(cases()))
def test_it_comes_near_a_pooled_model(kind, algo):
    # On pooled rows a round is one epoch, where the others' clients take five.
    rounds = "rounds=200" if algo == "centralized" else ""
    assert_near_scikit_learn(kind, f"algo={algo} {rounds} {typed(NEEDED.get(algo, {}))}")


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
