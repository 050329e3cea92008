"""The table of --columns, short names, number formats, and the plots against a setting."""

import csv
import io
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import stats
from stored_runs import report, rows, write_run
from support import cli, record_of, refused, uneven


def write_seeds(line, scores, **more):
    for seed, score in enumerate(scores):
        name = re.sub(r"\W", "_", f"{line} {seed}")
        write_run(name, f"{line} seed={seed}", [0.1, score, score, score], **more)


def markdown(capsys, line):
    lines = report(capsys, f"--format markdown {line}").splitlines()
    return [
        text[2:-2].split(" | ") for text in lines if text.startswith("| ") and "---" not in text
    ]


@pytest.fixture
def figures(monkeypatch):
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


def legend_of(figure):
    return [text.get_text() for legend in figure.legends for text in legend.texts]


def test_each_cell_and_each_mark_matches_a_direct_calculation(capsys):
    rng, methods = np.random.default_rng(0), ["fedavg", "fedprox", "scaffold"]
    places = [(data, alpha) for data in ("digits", "mnist") for alpha in (0.1, 1.0)]
    scores = {}
    for number, (data, alpha) in enumerate(places):
        for rank, algo in enumerate(methods):
            sample = (0.5 + 0.2 * rank * (number % 2) + rng.normal(0, 0.01, 3)).tolist()
            scores[algo, data, alpha] = sample
            # A rate that was tuned for each cell must not split the rows.
            tuned = f"client.lr={rng.uniform():.3f}"
            write_seeds(f"algo={algo} data={data} partition.alpha={alpha} {tuned}", sample)

    header, *body = markdown(capsys, "--columns data,partition.alpha --percent --digits 1")
    assert header == ["algo", *(f"{data}, partition.alpha={alpha}" for data, alpha in places)]
    assert [row[0] for row in body] == methods
    marked = 0
    for algo, *cells in body:
        for place, cell in zip(places, cells, strict=True):
            own = scores[algo, *place]
            rivals = [scores[other, *place] for other in methods if other != algo]
            tests = [stats.ttest_rel(own, other) for other in rivals]
            wins = all(test.pvalue < 0.05 and test.statistic > 0 for test in tests)
            text = f"{100 * statistics.fmean(own):.1f} ± {100 * statistics.stdev(own):.1f}"
            assert cell == (f"**{text}**" if wins else text)
            marked += wins
    assert marked == 2
    assert "The cells also differ in client.lr" in report(capsys, "--columns data,partition.alpha")

    found = rows(capsys, "--columns data,partition.alpha")[0]
    mean = found["mnist partition.alpha=0.1 test/macro_f1 mean"]
    assert float(mean) == statistics.fmean(scores["fedavg", "mnist", 0.1])
    latex = report(capsys, "--columns data,partition.alpha --format latex")
    assert r" & \multicolumn{2}{c}{Digits} & \multicolumn{2}{c}{MNIST} \\" in latex
    assert r"$\alpha$ = 0.1 & $\alpha$ = 1 &" in latex and "\nSCAFFOLD & " in latex


def test_a_condition_that_is_no_column_stays_in_the_rows(capsys):
    write_seeds("algo=fedavg attack=none", [0.9, 0.91, 0.93])
    write_seeds("algo=fedprox attack=noise", [0.2, 0.22, 0.21])
    assert markdown(capsys, "--columns data") == [
        ["algo", "attack", "digits"],
        ["fedavg", "none", "0.9133 ± 0.0153"],
        ["fedprox", "noise", "0.2100 ± 0.0100"],
    ]


def test_a_condition_that_changes_with_the_columns_is_named_in_every_format(capsys):
    write_seeds("partition.alpha=0.1 partition.clients=10", [0.5])
    write_seeds("partition.alpha=1 partition.clients=100", [0.3])
    caution = "The columns also differ in partition.clients."
    assert f"\n{caution}" in report(capsys, "--columns partition.alpha --format latex")
    assert cli("report runs --columns partition.alpha --format csv") == 0
    assert caution in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", ["--wide", "--columns algo", "--columns data", "--columns label"]
)
def test_no_group_hides_another_of_the_same_name(options, capsys):
    lines = ["algo=fedavg", "algo=fedprox label=FedAvg", "algo=scaffold label=FedAvg"]
    for number, line in enumerate(lines, 1):
        write_seeds(line, [number / 10])
    latex = report(capsys, f"{options} --format latex --metric f1 --metric test/macro_f1")
    assert sorted(re.findall(r"0\.\d{4}", latex)) == ["0.1000", "0.2000", "0.3000"]


def test_a_condition_that_a_method_brings_along_is_named(capsys):
    write_seeds("algo=fedavg", [0.2])
    write_seeds("algo=fedprox", [0.2])
    assert "differ" not in report(capsys, "--columns data")
    write_seeds("algo=feddf", [0.9])
    assert "\nThe methods differ in data.server\\_fraction" in report(
        capsys, "--wide --format latex"
    )


def test_no_method_wins_while_a_rival_is_running(capsys):
    write_seeds("algo=fedavg", [0.2, 0.21, 0.23])
    write_seeds("algo=fedprox", [0.9, 0.92, 0.91])
    assert "**" in report(capsys, "--wide --format markdown")
    write_run("late", "algo=scaffold", [0.1, 0.99], "running")
    assert "**" not in report(capsys, "--wide --format markdown")
    assert cli("report runs/late --x client.lr --log --plot plot.png") == 0


def test_aggregators_compete_under_each_attack(capsys):
    write_seeds("aggregate=mean attack=noise", [0.2, 0.21, 0.23])
    write_seeds("aggregate=median attack=noise", [0.9, 0.92, 0.91])
    assert markdown(capsys, "--columns attack")[2] == ["median", "**0.9100 ± 0.0100**"]


def test_a_parts_column_includes_its_conditions_and_a_grids_key_labels_the_rows(capsys):
    partitions = ["partition=iid", *(f"partition=dirichlet partition.alpha={x}" for x in (0.1, 1))]
    for number, partition in enumerate(partitions):
        for epochs in (1, 5):
            write_seeds(f"{partition} client.lr=0.{number}{epochs} client.epochs={epochs}", [0.5])
    header, *body = markdown(capsys, "--columns partition")
    assert header[0] == "client.epochs" and [row[0] for row in body] == ["1", "5"]
    assert sorted(header[1:]) == ["dirichlet, alpha=0.1", "dirichlet, alpha=1.0", "iid"]


def test_the_users_data_is_headed_by_its_file_or_function(capsys):
    write_seeds("data=table data.path=north.csv", [0.5], source="a")
    write_seeds("data=custom data._target_=mine.south", [0.5], source="b")
    assert sorted(markdown(capsys, "--columns data")[0]) == ["north.csv", "south"]
    renamed = report(capsys, "--columns data --format latex --rename south=A&B")
    assert r"A\&B" in renamed and "south" not in renamed
    assert "Did you mean south?" in refused("report runs --rename suoth=A", capsys)


def test_a_cell_with_a_diverged_seed_says_so_and_cannot_win(capsys):
    write_seeds("algo=fedavg", [0.2, 0.21, 0.23])
    write_seeds("algo=fedprox", [0.9, 0.92])
    write_run("bad", "algo=fedprox seed=2", [0.1, 0.1], "diverged")
    assert markdown(capsys, "--columns data")[2][1] == "0.9100 ± 0.0141 (1)"
    assert "Warning 1: seed 2 diverged" in report(capsys, "--columns data --format latex")


def test_personal_and_global_methods_share_a_column(capsys):
    write_seeds("algo=fedavg", [0.5, 0.52, 0.51])
    write_seeds("algo=ditto", [0.4, 0.4, 0.4], personal=0.9)
    for options in ("--columns data", "--wide", "--wide --metric f1", "--columns data --metric F1"):
        cells = {row[0]: row[1] for row in markdown(capsys, options)[1:]}
        assert cells == {"fedavg": "0.5100 ± 0.0100", "ditto": "**0.9000 ± 0.0000** †"}
    whole_tag = {row[0]: row[1] for row in markdown(capsys, "--wide --metric test/macro_f1")}
    assert whole_tag["ditto"] == "0.4000 ± 0.0000"
    ditto = rows(capsys, "--wide")[0]
    assert (ditto["test/macro_f1 mean"], ditto["personal/macro_f1 wins"]) == (
        "0.4000000000000001",
        "1",
    )


def test_short_names_stand_for_their_tags(capsys):
    line = f"{uneven()} rounds=2 data.val_fraction=0.2 hydra.run.dir=runs/a stop.metric=acc"
    assert cli(line) == 0
    assert record_of("runs/a")["stop_metric"] == "val/accuracy"
    for short, tag in {"acc": "test/accuracy", "loss": "test/loss", "norm": "update/norm"}.items():
        assert rows(capsys, f"--metric {short}") == rows(capsys, f"--metric {tag}")
    assert rows(capsys, "--x up_bytes") == rows(capsys, "--x comm/up_bytes")
    assert "Did you mean accuracy?" in refused("report runs --metric acuracy", capsys)
    assert cli(f"{line} algo=fedper model=mlp hydra.run.dir=personal") == 0
    assert record_of("personal")["stop_metric"] == "personal/val/accuracy"


def test_only_shares_become_percent(capsys):
    write_seeds("algo=fedavg", [0.75], validation=0.5)
    assert markdown(capsys, "--wide --percent --metric f1,loss")[1][1:3] == ["75.00", "0.2500"]
    assert markdown(capsys, "--percent --digits 0 --target 70")[1][1:] == ["75", "1", "50", "1.0"]
    assert rows(capsys, "--percent")[0]["mean"] == "75.0"
    assert "--percent is for shares" in refused("report runs --percent --metric loss", capsys)
    assert "--digits" in refused("report runs --digits -1", capsys)
    assert "Did you mean partition.alpha?" in refused(
        "report runs --columns partition.alfa", capsys
    )


@pytest.mark.parametrize(("metric", "worst_of"), [("accuracy", min), ("loss", max)])
def test_the_worst_client_is_found_in_each_run(metric, worst_of, capsys):
    assert cli(f"-m {uneven()} seed=0,1 rounds=1 eval.clients=true hydra.sweep.dir=runs") == 0
    by_run = [
        list(csv.DictReader(io.StringIO(x.read_text()))) for x in Path("runs").glob("*/*.csv")
    ]
    expected = [worst_of(float(row[metric]) for row in clients) for clients in by_run]
    last = rows(capsys, f"--by client --metric {metric}")[-1]
    assert (last["client"], float(last["mean"])) == ("worst client", statistics.fmean(expected))


def test_a_setting_can_be_the_x_axis(capsys, figures):
    for mu, score in {1.0: 0.4, 0.01: 0.8, 0.1: 0.6}.items():
        write_seeds(f"algo=fedprox algo.mu={mu} client.lr={score}", [score - 0.1, score + 0.1])
    write_seeds("algo=fedavg", [0.7, 0.7])
    report(capsys, "--x algo.mu --plot plot.png --percent")
    [axes] = figures[0].axes
    [(line, _, (bars,))] = axes.containers
    np.testing.assert_allclose(line.get_xydata(), [[0.01, 80], [0.1, 60], [1, 40]])
    np.testing.assert_allclose(np.ptp(bars.get_segments()[0][:, 1]), 20 * 2**0.5)
    assert [70, 70] in [list(line.get_ydata()) for line in axes.lines]
    assert axes.get_xscale() == "log" and legend_of(figures[0]) == ["FedAvg", "FedProx"]


def test_a_legend_holds_only_what_differs_within_a_panel(capsys, figures):
    write_seeds("algo=fedavg attack=none client.lr=0.1", [0.5])
    report(capsys, "--plot plot.png")
    write_seeds("algo=fedavg attack=noise client.lr=0.2", [0.5])
    write_seeds("algo=fedprox attack=none client.lr=0.3", [0.5])
    report(capsys, "--plot plot.png --panels attack")
    assert list(map(legend_of, figures)) == [[], ["FedAvg", "FedProx"]]


def test_curves_that_coincide_all_show(capsys, figures):
    for algo in ("fedavg", "fedprox", "scaffold"):
        write_seeds(f"algo={algo}", [0.5])
    report(capsys, "--plot plot.png")
    [axes] = figures[0].axes
    canvas = FigureCanvasAgg(figures[0])
    figures[0].set_dpi(200)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())
    (left, y), (right, _) = axes.transData.transform([(2.2, 0.5), (2.8, 0.5)]).astype(int)
    colours = {bytes(pixel[:3]).hex() for pixel in pixels[len(pixels) - y - 1, left:right]}
    assert {"0072b2", "d55e00", "009e73"} <= colours
