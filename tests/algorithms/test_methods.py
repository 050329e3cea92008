"""What the personal, clustered and serverless methods refuse, count and store."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    NEEDED,
    arrays,
    assert_close,
    cli,
    data_of,
    engine_of,
    metrics_of,
    model_of,
    offered,
    refused,
    simulate,
    slow,
    typed,
    uneven,
)

import fedrun
from fedrun.support import console, seeds
from fedrun.tasks.smoothing import SmoothedNextToken

SHORT = "client.epochs=1 client.batch_size=4 rounds=2"
NORMED = "model=custom model._target_=toy_parts.normed"
PERSONAL = ["fedrep", "fedbabu", "perfedavg", "pfedme", "fedproto", "ifca", "fedsa_lora", "gossip"]
OTHERS = ["fedlc", "fedntd", "fedexp", "qfedavg", "feddf", "heterofl"]
PARTS = [
    *(f"algo={name} {typed(NEEDED.get(name, {}))}" for name in PERSONAL + OTHERS),
    "participation=power_of_choice cohort=2",
    "aggregate=fltrust",
    "attack=backdoor",
    "privacy=dpsgd privacy.noise=1",
]


@pytest.mark.parametrize("part", PARTS)
def test_no_method_is_given_test_rows(part):
    """Whatever the held-out rows hold, training and each client's scored model are the same."""
    rng = np.random.default_rng(0)
    x, y, client = rng.normal(size=(40, 1, 4, 4)), np.arange(40) % 3, np.arange(40) // 8
    outcomes = []
    for test_x, test_y in [(x[:20], y[:20]), (-9 * x[20:], y[:20][::-1])]:
        test = {"x_test": test_x, "y_test": test_y, "client_test": np.arange(20) % 5}
        with engine_of(f"{arrays(x, y, client, **test)} {SHORT} {part}") as (_, engine):
            state = engine.state
            for _ in range(2):
                engine.evaluator.measure(state)
                state, _ = engine.runner.run(state, engine.runner.draw(state))
            models = dict(engine.personal.for_clients(state, list(range(5))))
        outcomes.append(
            (state.weights, {client: model.weights for client, model in models.items()})
        )
    assert_close(*outcomes)


@pytest.mark.parametrize("algo", [*PERSONAL, "fedexp"])
def test_a_stored_run_gives_the_models_that_were_scored(algo):
    line = f"{uneven((9, 9, 9))} {SHORT} algo={algo} {typed(NEEDED.get(algo, {}))} precision=fp64"
    assert cli(f"{line} name=run") == 0
    data, result, total = data_of(line), fedrun.load("outputs/run"), 0
    x, y = torch.tensor(data.held_out["test"].x), torch.tensor(data.held_out["test"].y)
    owners = data.find_owners().of_rows["test"]
    for client in range(3):
        logits = result.model(str(client))(x[owners == client])
        total += F.cross_entropy(logits, y[owners == client], reduction="sum").item()
    last = metrics_of("outputs/run")[-1]
    assert total / len(y) == pytest.approx(last.get("personal/loss") or last["test/loss"])


def test_fedexp_saves_and_chooses_the_mean_of_its_last_two_steps():
    line = f"{uneven()} {SHORT} algo=fedexp data.val_fraction=0.2 stop.metric=val/loss"
    assert cli(f"{line} name=run") == 0
    run = simulate(line)
    layout, thetas = run.experiment.network.layout, [state.weights for state in run.states]
    assert_close(model_of("outputs/run"), layout.views((thetas[1] + thetas[2]) / 2))
    best = json.loads(Path("outputs/run/run.json").read_text())["best_round"]
    expected = layout.views((thetas[best - 1] + thetas[best]) / 2)
    assert_close(torch.load("outputs/run/best.pt"), expected)


@pytest.mark.parametrize(
    "part", [slow(part) if n % 3 else part for n, part in enumerate(PARTS[:-2])]
)
def test_a_dataset_with_a_plain_loss_equals_arrays_with_the_built_in_task(part):
    common = f"data=custom precision=fp64 {SHORT} client.lr=0.1 {part}"
    plain_loss = "task=custom task._target_=torch.nn.functional.cross_entropy"
    streamed = simulate(
        f"{common} data._target_=toy_datasets.blobs data.read_whole=false {plain_loss}"
    )
    in_memory = simulate(f"{common} data._target_=toy_datasets.blob_arrays")
    assert_close(streamed.model, in_memory.model, 1e-9)
    for tag in {"personal/loss", "test/loss"} & in_memory.metrics[-1].keys():
        assert streamed.metrics[-1][tag] == pytest.approx(in_memory.metrics[-1][tag])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("algo=fedlc data=least_squares", "one class for each row"),
        ("algo=fedntd data=least_squares", "one class for each row"),
        ("algo=fedsa_lora model=mlp", "lora_A"),
        ("algo=feddf data.server_fraction=0", "server's rows"),
        (f"algo=feddf {NORMED}", "running statistics"),
        (
            "model=custom model._target_=algorithms.test_methods.WiderInTraining",
            "10 values for each",
        ),
        ("algo=feddf aggregate=median", "one by one"),
        ("algo=ifca aggregate=krum", "group by group"),
        ("algo=ifca server.momentum=0.9", "no server optimiser"),
        (f"algo=ifca {NORMED}", "running statistics"),
        (f"algo=gossip {NORMED}", "running statistics"),
        ("algo=gossip compress=topk", "whole weights"),
        ("algo=gossip participation=fedbuff", "late updates"),
        ("algo=gossip algo.topology=rong", "ring, random, complete or a file"),
        ("algo=heterofl model=mlp algo.rates=[2]", "shares up to 1"),
        ("algo=heterofl model=resnet18", "cannot be followed"),
        (
            "algo=heterofl model=custom model._target_=algorithms.test_methods.Skipping",
            "no plain chain",
        ),
        (
            "algo=fedbabu model=custom model._target_=algorithms.test_methods.zero_head",
            "starts at zero",
        ),
        ("aggregate=fltrust data.server_fraction=0", "server's rows"),
        ("aggregate=fltrust algo=scaffold", "something else"),
        ("aggregate=fltrust algo=fedper model=mlp", "something else"),
        ("aggregate=median aggregate.mixing=true cohort=2", "cohort of 3"),
        ("attack=backdoor data=least_squares", "needs images"),
        ("attack=backdoor attack.target=10", "from 0 to 9"),
        ("participation=power_of_choice participation.candidates=3", "only 3"),
        ("client.label_smoothing=0.1 data=least_squares", "multiclass and next_token"),
        ("client.schedule=step", "client.milestones"),
        ("client.schedule=step client.milestones=[0.5]", "must list rounds"),
    ],
)
def test_what_has_no_sound_meaning_is_refused_with_the_reason(line, reason, capsys):
    assert reason in refused(line, capsys)
    assert not list(Path().rglob("metrics.jsonl"))


class Skipping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, width) for width in (64, 64, 10))

    def forward(self, x):
        hidden = self.layers[0](x.flatten(1)).relu()
        return self.layers[2](self.layers[1](hidden) + hidden.flip(1))


def zero_head():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 9), torch.nn.Linear(9, 10))
    torch.nn.init.zeros_(model[2].weight)
    return model


@pytest.mark.parametrize("algo", ["fedrep", "fedbabu", "fedproto", "heterofl"])
def test_a_method_that_needs_hidden_layers_offers_them(algo, capsys):
    _, command = offered(f"algo={algo} rounds=0", capsys)
    assert "model=mlp" in command and cli(command) == 0


def test_ifca_finds_the_clusters_and_revives_a_model_that_nobody_chooses():
    rng = np.random.default_rng(0)
    x, client = rng.normal(size=(480, 4)), np.arange(480) // 40
    y = (x[:, 0] > 0) ^ (client % 2 == 1)  # Every other client has the opposite labels.
    data = arrays(
        x[::2], y[::2], client[::2], x_test=x[1::2], y_test=y[1::2], client_test=client[1::2]
    )
    line = (
        f"{data} algo=ifca algo.clusters=2 client.epochs=1 rounds=12 eval.every=12 algo.patience=2"
    )
    for seed in range(4):
        last = simulate(f"{line} seed={seed}").metrics[-1]
        assert last["personal/accuracy"] > 0.9 and last["ifca/clusters"] == 2
    with engine_of(line) as (_, engine):
        state = engine.state
        state.server["models"][1] = 100 * torch.eye(10)[-1]  # It always predicts one class.
        for _ in range(12):
            state, metrics = engine.runner.run(state, engine.runner.draw(state))
    assert metrics["ifca/clusters"] == 2


def test_gossip_counts_bytes_by_edges_and_an_absent_client_keeps_its_weights():
    line = f"{uneven()} {SHORT} algo=gossip precision=fp64"
    Path("star.csv").write_text("0,1\n0,2\n0,3\n0,4\n")
    for topology, edges in {"ring": 5, "complete": 10, "star.csv": 4}.items():
        run = simulate(f"{line} algo.topology={topology}")
        sent = 2 * edges * run.states[0].weights.nbytes
        assert run.metrics[1]["comm/up_bytes"] == run.metrics[1]["comm/down_bytes"] == sent
        models = run.states[2].server["models"]
        assert run.metrics[2]["gossip/disagreement"] == pytest.approx(models.var(0, False).sum())
    run = simulate(f"{line} cohort=3")
    drawn = seeds.generator(0, "cohort", 1).choice(5, 3, replace=False)
    assert set(run.states[1].server["models"].any(1).nonzero().flatten().tolist()) == set(drawn)


def test_a_file_of_edges_is_read_as_people_save_it_and_may_not_change(capsys):
    line = f"{uneven()} {SHORT} algo=gossip"
    ring = simulate(line).model
    text = '# a ring\r\n0, 1\r\n1 2\r\n\r\n3;2\r\n"3","4"\r\n4\t0\r\n0,1\r\n'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("edges.txt").write_bytes(text.encode(encoding))
        assert_close(simulate(f"{line} algo.topology=edges.txt").model, ring)
    line += " algo.topology=edges.txt name=run"
    assert cli(line) == 0
    Path("edges.txt").write_text("0,1\n2,3\n")
    assert "other files for its algorithm" in refused(f"{line} rounds=3", capsys)
    assert "3 parts" in simulate(line).experiment.warnings[0]
    Path("edges.txt").write_text("0,1\n2,5\n")
    assert "line 2 is '2,5'" in refused(f"{line} name=other", capsys)


def test_fedbabu_sends_no_head_and_compression_counts_in_its_place():
    line = f"{uneven()} {SHORT} algo=fedbabu model=mlp model.width=4"
    body = (6 + 1) * 4 + (4 + 1) * 4
    first = simulate(line).metrics[1]
    assert first["comm/up_bytes"] == first["comm/down_bytes"] == 5 * 4 * body
    compressed = simulate(f"{line} compress=topk compress.fraction=0.01").metrics[1]
    assert compressed["comm/up_bytes"] == 5 * 8


def test_the_servers_rows_are_training_rows_that_no_client_has():
    plain, data = (
        data_of(f"data.val_fraction=0.1 data.server_fraction={share}") for share in (0, 0.1)
    )
    rows = data.source_rows
    assert sorted([*rows["server"], *rows["train"]]) == plain.source_rows["train"].tolist()
    assert len(data.server) == 129 and np.ptp(np.bincount(data.server.y)) <= 1
    assert data.held_out.keys() == {"test", "val"}
    for name in data.held_out:
        np.testing.assert_array_equal(rows[name], plain.source_rows[name])


def test_a_given_server_split_is_trained_on_and_never_scored():
    x, y = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 2
    train, server, test = map(torch.utils.data.TensorDataset, x.split(20), y.split(20))
    data = {"train": train, "server": server, "test": test}
    settings = {"aggregate": "fltrust", "rounds": 1, "partition.clients": 3, "partition": "iid"}
    result = fedrun.run({"data": data, **settings})
    assert not [tag for tag in result.metrics[-1] if tag.startswith("server/")]
    assert np.load(result.folder / "partition.npz")["indices"].shape == (20,)


def test_label_smoothing_of_tokens_equals_torch():
    logits = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets, task = torch.tensor([[1, 4, -1], [0, 2, 2]]), SmoothedNextToken(0.2)
    F.cross_entropy(
        logits.mT, targets, ignore_index=-1, reduction="sum", label_smoothing=0.2
    ).backward()
    assert_close(task.gradient(logits.detach(), targets), logits.grad, 1e-6)


def test_the_step_schedule_cuts_the_rate_to_a_tenth_and_the_exponential_one_as_before():
    def rates(schedule):
        run = simulate(f"{uneven()} {SHORT} rounds=3 client.lr=1 client.schedule={schedule}")
        return [row["train/lr"] for row in run.metrics[1:]]

    assert rates("step client.milestones=[2]") == [1, 1, 0.1]
    assert rates("exponential client.warmup_rounds=2") == [0.5, 0.99, 0.99**2]


def test_only_stragglers_are_stopped_if_an_algorithm_trains_past_client_epochs():
    line = f"{uneven()} {SHORT} algo=fedrep {typed(NEEDED['fedrep'])}"
    nobody_straggles = simulate(f"{line} participation.stragglers=1e-9")
    assert_close(nobody_straggles.states[2].clients, simulate(line).states[2].clients)


def test_fedexp_does_not_undo_the_discount_of_a_stale_update():
    buffered = "participation=fedbuff participation.concurrency=4 cohort=1 rounds=6"
    rows = simulate(f"{uneven((9, 9, 9, 9))} {SHORT} algo=fedexp {buffered}").metrics[1:]
    assert max(row["async/staleness"] for row in rows) > 1
    assert [row["fedexp/step"] for row in rows] == [1] * 6


@pytest.mark.parametrize(
    ("method", "values"),
    [
        ("gossip", 0),
        ("ifca algo.clusters=3", 3 * 63),
        ("heterofl algo.rates=[0.25]", 15),
        ("fedproto", 3 * 4),
        ("fedbabu", 48),
    ],
)
def test_downloads_are_counted_in_a_round_in_which_every_client_fails(method, values):
    line = f"{uneven()} {SHORT} model=mlp model.width=4 participation.dropout=0.9999 algo={method}"
    first = simulate(line).metrics[1]
    assert (first["comm/up_bytes"], first["comm/down_bytes"]) == (0, 5 * 4 * values)


@pytest.mark.parametrize(
    "method", ["algo=gossip", "algo=heterofl", "participation=power_of_choice cohort=2"]
)
def test_inspect_gives_the_traffic_of_a_real_round(method, capsys):
    line = f"{uneven()} {SHORT} model=mlp model.width=4 {method}"
    first = simulate(line).metrics[1]
    assert cli(f"inspect {line}") == 0
    down, up = (console.size(first[f"comm/{way}_bytes"]) for way in ("down", "up"))
    assert f"{down} down and {up} up" in capsys.readouterr().out


def test_a_branch_with_other_clusters_begins_them_anew(capsys):
    line = f"{uneven()} {SHORT} algo=ifca"
    assert cli(f"{line} name=two") == 0
    assert cli(f"{line} algo.clusters=3 rounds=3 start_from=outputs/two") == 0
    assert "its state is dropped" in capsys.readouterr().err


def test_the_server_takes_no_clients_last_row():
    data = data_of(f"{uneven((23, 1, 1, 1, 5))} data.server_fraction=0.7")
    assert len(data.sizes) == 5 and len(data.server) == 22


class WiderInTraining(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        return super().forward(x.flatten(1)).repeat(1, 2 if self.training else 1)
