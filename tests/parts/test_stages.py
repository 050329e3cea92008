"""Compression, faulty clients, aggregators, participation and the count of bytes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from support import arrays, assert_close, cli, engine_of, first_round, refused, simulate, uneven

from fedrun import Sender, Server
from fedrun.stages.geometric_median import GeometricMedian
from fedrun.stages.krum import Krum
from fedrun.stages.median import Median
from fedrun.stages.qsgd import QSGD
from fedrun.stages.robust import trimmed_mean
from fedrun.stages.topk import TopK
from fedrun.stages.trimmed_mean import TrimmedMean

WEIGHTS = 21  # of `uneven`'s linear model


def aggregated(stage, rows):
    server = Server(1, 1.0, {}, ids=list(range(len(rows))))
    return stage.aggregate({"delta": torch.tensor(rows)}, server)["delta"].numpy()


def sent(stage, delta, seed=0):
    state = stage.first_client_state(delta)
    client = Sender(0, 1, 1, state, {}, np.random.default_rng(seed))
    return stage.send({"delta": delta.clone()}, client)["delta"]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6, 11, 20, 70])
def test_aggregators_equal_scipys_and_drop_what_is_not_finite(count):
    rng = np.random.default_rng(count)
    rows = rng.normal(size=(count, 7)) * rng.choice([1, 1, 30], (count, 1))
    spoilt = np.r_[rows, [[np.inf] * 7], [[np.nan, *[0] * 6]]]
    np.testing.assert_allclose(aggregated(Median(), spoilt), np.median(rows, 0))
    faulty = max(count // 5, count > 2)
    trimmed = stats.trim_mean(rows, (faulty + 0.1) / count)
    np.testing.assert_allclose(aggregated(TrimmedMean(0.2), spoilt), trimmed)

    squares = np.sort(((rows[:, None] - rows) ** 2).sum(2))[:, 1:]
    chosen = squares[:, : max(1, count - faulty - 2)].sum(1).argmin()
    np.testing.assert_array_equal(aggregated(Krum(0.2), spoilt), rows[chosen])

    def total(point):
        return np.linalg.norm(rows - point, axis=1).sum()

    least = optimize.minimize(total, rows.mean(0) + 0.1).fun
    assert total(aggregated(GeometricMedian(), spoilt)) <= least + 1e-4


@pytest.mark.parametrize("aggregator", ["trimmed_mean", "krum"])
def test_one_noisy_site_in_four_is_kept_out_and_two_updates_are_refused(aggregator, capsys):
    line = "partition=iid partition.clients=4 attack=noise attack.share=0.25 attack.scale=10"
    line += f" aggregate={aggregator} rounds=5 eval.every=5"
    assert simulate(line).metrics[-1]["test/accuracy"] > 0.9
    assert simulate(f"{line} participation.dropout=0.4").metrics[-1]["test/accuracy"] > 0.85
    assert "cohort of 3 or more" in refused(f"{line} cohort=2", capsys)


@pytest.mark.parametrize(
    ("bucket", "norm", "scales"), [(None, "l2", [5.4609**0.5] * 5), (3, "max", [0.5] * 3 + [2] * 2)]
)
def test_qsgd_is_unbiased_and_on_its_grid(bucket, norm, scales):
    delta, stage = torch.tensor([0.5, -0.03, 0.0, 2.0, -1.1], dtype=float), QSGD(3, bucket, norm)
    draws = torch.stack([sent(stage, delta, seed) for seed in range(2000)])
    levels = draws * 3 / torch.tensor(scales, dtype=float)
    assert_close(levels, levels.round(), 1e-12)
    assert ((draws.mean(0) - delta).abs() <= 4 * draws.std(0) / 2000**0.5 + 1e-12).all()
    assert not sent(stage, torch.zeros(5)).any()


def test_qsgd_with_two_bits_keeps_a_long_vector_and_counts_a_sparse_code():
    stage, generator = QSGD(2, 512, "max"), torch.Generator().manual_seed(0)
    delta = torch.randn(200_000, generator=generator)
    assert (sent(stage, delta) - delta).square().sum() < 2 * delta.square().sum()

    sparse = torch.zeros(1024).index_fill_(0, torch.tensor([0, 5, 700]), 1)
    client = Sender(0, 1, 1, {}, {}, np.random.default_rng(0))
    stage.send({"delta": sparse}, client)
    codes = ["0" * (len(f"{gap:b}") - 1) + f"{gap:b}" + "+" + "1" for gap in (1, 5, 695)]
    assert client.bytes["delta"] == 2 * 4 + -(-len("".join(codes)) // 8)


def test_top_k_sends_exactly_k_entries_among_ties():
    delta = torch.tensor([1.0, -3, 1, 0, -1, 0, 0, 0, 0, 0])
    assert sent(TopK(0.3, True), delta).tolist() == [1, -3, 1, *[0] * 7]
    assert_close(sent(TopK(0.7, False), delta), delta)


@pytest.mark.parametrize("rounded_up", [0, 1])
def test_rounding_in_fp64_does_not_decide_between_equal_entries_of_top_k(rounded_up):
    delta = torch.tensor([0.3, -0.3, 0.1, 0.2], dtype=float)
    delta[rounded_up] *= 1 + 1e-15
    assert sent(TopK(0.25, True), delta).tolist() == [delta[0], 0, 0, 0]


@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        ("sign_flip attack.scale=3", lambda delta, honest: -3 * delta),
        ("alie", lambda delta, honest: honest.mean(0) + 1.5 * honest.std(0, ddof=1)),
        ("ipm", lambda delta, honest: -2 * honest.mean(0)),
    ],
)
def test_faulty_clients_send_what_the_papers_say(attack, forged):
    line = f"{uneven()} precision=fp64 server.weighting=uniform rounds=1"
    with engine_of(line) as (experiment, engine):
        deltas = np.stack([first_round(experiment, engine, [i]).mean["delta"] for i in range(5)])
    assert cli(f"{line} attack={attack} attack.share=0.4 name=a") == 0
    faulty = [*map(int, json.loads(Path("outputs/a/attack.json").read_text())["faulty"])]
    deltas[faulty] = forged(deltas[faulty], np.delete(deltas, faulty, 0))
    model = torch.load("outputs/a/model.pt")
    assert len(faulty) == 2
    np.testing.assert_allclose(model["bias"], -deltas.mean(0)[-3:], atol=1e-12)


def test_flipped_labels_equal_a_file_with_those_labels():
    x, y, client = (
        np.random.default_rng(0).normal(size=(40, 3)),
        np.arange(40) % 4,
        np.arange(40) // 8,
    )
    run = simulate(f"{arrays(x, y, client)} attack=label_flip rounds=2")
    [faulty] = run.experiment.parts["attack"].faulty
    flipped = arrays(x, np.where(client == faulty, 3 - y, y), client)
    assert_close(run.model, simulate(f"{flipped} rounds=2").model)


def test_a_robust_aggregator_outlives_a_client_that_diverges():
    x = np.random.default_rng(0).normal(size=(40, 3)) * np.repeat([1, 1, 1, 1, 1e30], 8)[:, None]
    line = f"{arrays(x, x[:, 0].clip(-1, 1), np.arange(40) // 8)} rounds=2"
    line += " data.scale=none client.lr=0.05"
    assert cli(line) == 3
    assert simulate(f"{line} aggregate=median").metrics[-1]["aggregate/dropped"] == 1


def test_stages_act_on_fednovas_step():
    line = f"{uneven()} algo=fednova precision=fp64 client.batch_size=4 rounds=2"
    plain = simulate(line).model
    assert_close(simulate(f"{line} compress=topk compress.fraction=1").model, plain, 1e-12)
    flipped = simulate(f"{line} attack=sign_flip attack.share=1 rounds=1").model
    assert_close(flipped["bias"], -simulate(f"{line} rounds=1").model["bias"], 1e-12)


@pytest.mark.parametrize(
    ("line", "up", "down"),
    [
        ("algo=fedpa", 4 * WEIGHTS, 4 * WEIGHTS),
        ("algo=scaffold", 8 * WEIGHTS, 8 * WEIGHTS),
        ("algo=feddyn", 4 * WEIGHTS, 4 * WEIGHTS),  # Its h stays on the server.
        ("algo=fednova", 4 * WEIGHTS + 4, 4 * WEIGHTS),
        ("algo=local", 0, 0),
        ("algo=centralized", 0, 0),
        ("compress=topk compress.fraction=0.1", 8 * 3, 4 * WEIGHTS),
        ("compress=qsgd compress.bits=4 aggregate=krum", 4 + 11, 4 * WEIGHTS),
        ("model=custom model._target_=toy_parts.normed", 4 * (63 + 10) + 8, 4 * (63 + 10) + 8),
        ("model=custom model._target_=toy_parts.normed algo=fedbn", 4 * 53, 4 * 53),
    ],
)
def test_bytes_count_all_that_is_sent(line, up, down):
    rows = simulate(f"{uneven()} cohort=3 rounds=2 {line}").metrics
    totals = [(row["comm/up_bytes"], row["comm/down_bytes"]) for row in rows]
    assert totals == [(3 * round * up, 3 * round * down) for round in range(3)]


def many(count=40):
    x = np.random.default_rng(0).normal(size=(4 * count, 2))
    return f"{arrays(x, x[:, 0] > 0, np.arange(4 * count) // 4)} client.batch_size=1 cohort=10"


def draws(line, rounds):
    """The cohorts alone, without training."""
    with engine_of(line) as (experiment, engine):
        state = engine.state
        for _ in range(rounds):
            yield (members := experiment.sampler.draw(state))
            past = dict.fromkeys(members.pending, state)
            parts = {"participation": members.state}
            state = replace(state, round=members.round, parts=parts, past=past)


def test_poisson_dropout_and_stragglers_have_their_rates():
    line = f"{many()} participation=poisson participation.dropout=0.3 participation.stragglers=0.5"
    rounds = list(draws(line, 600))
    contacted, steps = [r.contacted for r in rounds], np.concatenate([r.steps for r in rounds])
    assert (np.mean(contacted), np.var(contacted)) == pytest.approx((10, 7.5), rel=0.12)
    assert len(steps) / sum(contacted) == pytest.approx(0.7, abs=0.03)
    assert set(steps) == set(range(1, 21)) and steps.mean() == pytest.approx(15.25, abs=0.3)


def test_a_round_in_which_nobody_arrives_changes_nothing():
    run = simulate(f"{many()} cohort=1 participation.dropout=0.6 server.momentum=0.9 rounds=9")
    empty = [n for n in range(2, 10) if not run.metrics[n]["cohort/size"]]
    assert empty and run.metrics[-1]["comm/down_bytes"] == 9 * 4 * 6
    for n in empty:
        assert_close(run.states[n].weights, run.states[n - 1].weights)
        assert_close(run.states[n].optimizer, run.states[n - 1].optimizer)


def test_fedbuff_with_equal_times_and_no_more_clients_than_its_buffer_is_fedavg():
    line = f"{many()} participation.spread=0 rounds=4"
    buffered = simulate(f"{line} participation=fedbuff participation.concurrency=10")
    assert_close(buffered.model, simulate(line).model)
    assert [row["async/clock"] for row in buffered.metrics[1:]] == [20, 40, 60, 80]


def test_fedbuff_keeps_its_clients_at_work_and_discounts_stale_updates():
    rounds = list(draws(f"{many(200)} participation=fedbuff participation.concurrency=50", 200))
    at_work = np.cumsum([r.contacted - len(r.ids) for r in rounds])
    assert set(at_work) == {49}  # The last to arrive is replaced after the step.
    last = rounds[-1]
    weights = (1 + last.round - last.start_rounds) ** -0.5
    np.testing.assert_allclose(last.shares, weights / weights.sum())
    # By Little's law, an update is as old as the concurrency in units of the buffer.
    ages = [r.metrics["async/staleness"] for r in rounds[50:]]
    assert np.mean(ages) == pytest.approx(49 / 10, rel=0.1)


def test_a_stage_is_refused_where_nothing_is_sent(capsys):
    assert "nothing to act on" in refused("algo=local compress=topk", capsys)


def test_report_plots_against_bytes(capsys):
    assert cli(f"-m {uneven()} compress=none,topk rounds=2 name=s") == 0
    capsys.readouterr()
    assert cli("report outputs/s --x comm/up_bytes --plot p.svg") == 0
    assert "840 B" in capsys.readouterr().out and "bytes sent" in Path("p.svg").read_text()
    assert "comm/up_bytes?" in refused("report outputs/s --x comm/up_byte", capsys)


def test_report_draws_a_panel_for_each_value_of_a_setting(capsys, monkeypatch):
    figures = []
    monkeypatch.setattr("fedrun.support.drawing.save", lambda fig, *_, **__: figures.append(fig))
    monkeypatch.setattr("fedrun.runs.recorder.Recorder.picture", lambda *_: None)
    assert cli("-m attack=none,noise aggregate=mean,median rounds=1 name=s") == 0
    assert cli("report outputs/s --panels attack --plot p.png") == 0
    assert [axes.get_title() for axes in figures[-1].axes] == ["attack = none", "attack = noise"]
    assert [len(axes.lines) for axes in figures[-1].axes] == [2, 2]
    assert "show attack, aggregate" in refused("report outputs/s --panels xyz", capsys)


@pytest.mark.parametrize("count", range(1, 35))
def test_the_middle_of_any_number_of_rows_is_that_of_a_sort(count):
    rows = torch.randn(count, 20_000, generator=torch.Generator().manual_seed(count)).round(
        decimals=1
    )
    for cut in {count // 5, (count - 1) // 2}:
        expected = rows.sort(0).values[cut : count - cut].mean(0)
        assert torch.allclose(trimmed_mean(rows, cut), expected, atol=1e-6)


def test_a_stale_update_counts_less_also_when_it_is_alone_in_the_buffer():
    client = np.arange(12)
    line = f"{arrays(np.ones((12, 1)), np.full(12, 0.5), client)} model.bias=false precision=fp64"
    line += " participation=fedbuff participation.concurrency=12 participation.spread=0 cohort=1"
    run = simulate(f"{line} client.epochs=1 client.lr=1 rounds=12")
    steps = np.diff([state.weights.item() for state in run.states])
    assert run.metrics[12]["async/staleness"] == 11
    assert steps == pytest.approx(0.5 / np.sqrt(1 + client))  # All twelve started from 0.
