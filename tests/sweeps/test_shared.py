"""A sweep trains the rounds that its jobs have in common once, with unchanged results."""

from pathlib import Path

import pytest
from support import assert_same_run, cli, record_of

from fedrun.engine.round.run import RoundRunner


@pytest.fixture
def trained_rounds(monkeypatch):
    rounds, train = [], RoundRunner.run

    def counting(self, state, members):
        rounds.append(members.round)
        return train(self, state, members)

    monkeypatch.setattr(RoundRunner, "run", counting)
    return rounds


@pytest.mark.parametrize(
    "more",
    [
        "data.val_fraction=0.1 eval.every=3 server.optimizer=adam server.lr=0.1",
        "model=mlp compress=topk participation.dropout=0.7 cohort=2",
        "privacy=gaussian privacy.epsilon=4",
        "participation=fedbuff cohort=3 participation.concurrency=6",
    ],
)
def test_a_burn_in_runs_once_and_each_job_equals_itself_alone(more, trained_rounds):
    common = f"rounds=6 client.epochs=3 {more}"
    assert cli(f"-m {common} algo=fedpa,fedavg algo.burn_in_rounds=2,4 name=all") == 0
    assert trained_rounds == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 5, 6, 6]
    assert not Path("outputs/all/.shared").exists()
    for algo, burn_in in [("fedpa", 4), ("fedavg", 2)]:
        assert cli(f"{common} algo={algo} algo.burn_in_rounds={burn_in} name={algo}") == 0
        folder = Path(f"outputs/all/algo={algo},algo.burn_in_rounds={burn_in}")
        assert_same_run(folder, f"outputs/{algo}")
        assert record_of(folder)["origin"] is None
        alone = {path.name for path in Path("outputs", algo).glob("[!e]*")}
        assert {path.name for path in folder.glob("[!e]*")} == alone


@pytest.mark.parametrize(
    "varied",
    ["seed=0,1", "client.lr=0.1,0.2", "algo=fedavg,fedprox", "eval.every=1,2", "threads=1,2"],
)
def test_jobs_that_could_differ_share_nothing(varied, trained_rounds):
    assert cli(f"-m rounds=3 {varied}") == 0
    assert trained_rounds == [1, 2, 3] * 2


def test_a_rate_that_depends_on_the_last_round_is_not_shared(trained_rounds):
    assert cli("-m rounds=2,3 client.schedule=cosine") == 0
    assert trained_rounds == [1, 2, 1, 2, 3]
