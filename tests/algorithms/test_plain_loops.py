"""Methods against plain PyTorch loops, which use modules and `torch.optim` and no flat weights."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain import Loop, assert_equals_a_plain_loop, batches
from support import assert_close, simulate, uneven
from torch import nn

from fedrun.support import seeds

RECIPE = "precision=fp64 client.epochs=2 client.batch_size=4 client.lr=0.1"
MLP = f"{RECIPE} model=mlp model.width=6"
HEAVY = "client.momentum=0.5 client.weight_decay=0.01 client.clip_norm=0.5"
HEAD = "5."


def rows_of(data, client):
    rows = data.examples_of([client])
    return torch.tensor(rows.x), torch.tensor(rows.y)


def held_out_rows_of(data, client):
    test = data.held_out["test"]
    is_clients = data.find_owners().of_rows["test"] == client
    return torch.tensor(test.x[is_clients]), torch.tensor(test.y[is_clients])


def personal_loss(data, logits_of):
    """The pooled test loss, given `logits_of(client, x)`."""
    rows = [held_out_rows_of(data, client) for client in range(len(data.sizes))]
    losses = [
        F.cross_entropy(logits_of(client, x), y, reduction="none")
        for client, (x, y) in enumerate(rows)
        if len(y)
    ]
    return torch.cat(losses).mean().item()


def weighted_mean(models, weights):
    shares, mean = np.asarray(weights) / np.sum(weights), copy.deepcopy(models[0])
    for name, value in mean.state_dict().items():
        value.copy_(
            sum(q * model.state_dict()[name] for q, model in zip(shares, models, strict=True))
        )
    return mean


class Masked(Loop):
    def fit(self, model, round, client, trains):
        """Train the parameters whose names pass `trains`, with a new optimiser."""
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trains(name)).grad = None
        (x, y), optimizer = rows_of(self.data, client), self.optimizer(model)
        for batch in self.steps(round, client, len(y)):
            optimizer.zero_grad()
            self.backward(model, x[batch], y[batch], client)
            if self.config.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), self.config.clip_norm)
            optimizer.step()
        return model


@pytest.mark.parametrize("options", [HEAVY, "client.optimizer=adamw client.weight_decay=0.1"])
def test_fedrep(options):
    class FedRep(Masked):
        local = (HEAD,)

        def train(self, round, client):
            model = copy.deepcopy(self.model)
            if client in self.previous:
                model[5].load_state_dict(self.previous[client][5].state_dict())
            self.fit(model, round, client, lambda name: name.startswith(HEAD))
            return self.fit(model, round, client, lambda name: not name.startswith(HEAD))

    line = f"{uneven()} {MLP} {options} algo=fedrep algo.head_epochs=2"
    run, loop = assert_equals_a_plain_loop(line, FedRep, rounds=2, tolerance=1e-10)

    def logits(client, x):
        return loop.previous[client][5](loop.model[:5](x))

    assert run.metrics[-1]["personal/loss"] == pytest.approx(personal_loss(loop.data, logits))


def test_fedbabu():
    class FedBABU(Masked):
        def train(self, round, client):
            model = copy.deepcopy(self.model)
            return self.fit(model, round, client, lambda name: not name.startswith(HEAD))

    line = f"{uneven()} {MLP} {HEAVY} algo=fedbabu eval.finetune_epochs=2"
    run, loop = assert_equals_a_plain_loop(line, FedBABU, rounds=2)

    def logits(client, x):
        return loop.fit(copy.deepcopy(loop.model), 2, client, lambda _name: True)(x)

    assert run.metrics[-1]["personal/loss"] == pytest.approx(personal_loss(loop.data, logits))
    first = run.experiment.network.layout.views(run.states[0].weights)
    assert run.model["5.weight"].equal(first["5.weight"])


def test_fedsa_lora():
    class SharedA(Loop):
        local = ("lora_B", "head")

    model = "model=custom model._target_=toy_parts.WithLora"
    run, _ = assert_equals_a_plain_loop(f"{uneven()} {RECIPE} {model} algo=fedsa_lora", SharedA, 3)
    assert run.metrics[1]["comm/up_bytes"] == 5 * 4 * 6 * 8


def test_perfedavg_takes_the_second_gradient_on_another_batch():
    class PerFedAvg(Loop):
        def steps(self, round, client, size):
            first = batches(self.config, round, client, size)
            orders = [
                seeds.generator(0, f"second batch {epoch}", round, client).permutation(size)
                for epoch in (1, 2)
            ]
            x, y = rows_of(self.data, client)
            second = [
                orders[2 * step // len(first)][rows.numpy()] for step, rows in enumerate(first)
            ]
            self.second = iter([(x[rows], y[rows]) for rows in second])
            return first

        def backward(self, model, x, y, client):
            adapted = after_a_step(model, x, y)
            x, y = next(self.second)
            gradients = torch.autograd.grad(F.cross_entropy(adapted(x), y), adapted.parameters())
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient

    def after_a_step(model, x, y):
        adapted = copy.deepcopy(model)
        adapted.zero_grad()
        F.cross_entropy(adapted(x), y).backward()
        torch.optim.SGD(adapted.parameters(), 0.2).step()
        return adapted

    line = f"{uneven()} {MLP} algo=perfedavg algo.alpha=0.2"
    run, loop = assert_equals_a_plain_loop(line, PerFedAvg, rounds=2)

    def logits(client, x):
        train_x, train_y = rows_of(loop.data, client)
        first = batches(loop.config, 2, client, len(train_y))[0]
        return after_a_step(loop.model, train_x[first], train_y[first])(x)

    assert run.metrics[-1]["personal/loss"] == pytest.approx(personal_loss(loop.data, logits))


def test_pfedme_on_clients_with_different_steps():
    class PFedMe(Loop):
        personal = {}

        def train(self, round, client):
            self.personal[client] = copy.deepcopy(self.model)
            return super().train(round, client)

        def backward(self, model, x, y, client):
            personal = self.personal[client]
            pairs = list(zip(personal.parameters(), model.parameters(), strict=True))
            for _ in range(3):
                personal.zero_grad()
                pull = sum((v - w.detach()).square().sum() for v, w in pairs)
                (F.cross_entropy(personal(x), y) + 2 * pull).backward()
                torch.optim.SGD(personal.parameters(), 0.1).step()
            for v, w in pairs:
                w.grad = 4 * (w - v).detach()

    line = f"{uneven()} {MLP} algo=pfedme algo.mu=4 algo.steps=3 algo.personal_lr=0.1"
    run, loop = assert_equals_a_plain_loop(line, PFedMe, rounds=2)
    expected = personal_loss(loop.data, lambda client, x: loop.personal[client](x))
    assert run.metrics[-1]["personal/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("classes", [3, 2])
def test_fedproto(classes):
    class FedProto(Loop):
        local, prototypes = ("",), None

        def backward(self, model, x, y, client):
            h = model[:5](x)
            pull = 0 if self.prototypes is None else F.mse_loss(h, self.prototypes[y])
            (F.cross_entropy(model[5](h), y) + 0.7 * pull).backward()

        @torch.no_grad()
        def mean_features(self, label):
            rows = [(model, *rows_of(self.data, client)) for client, model in self.previous.items()]
            means = [model[:5](x[y == label]).mean(0) for model, x, y in rows if label in y]
            return torch.stack(means).mean(0)

        def round(self, round):
            super().round(round)
            self.prototypes = torch.stack([self.mean_features(label) for label in range(classes)])

    line = f"{uneven(classes=classes)} {MLP} algo=fedproto algo.mu=0.7"
    run, loop = assert_equals_a_plain_loop(line, FedProto, rounds=3)
    assert_close(run.states[-1].server["prototypes"], loop.prototypes, 1e-12)

    def logits(client, x):
        return -torch.cdist(loop.previous[client][:5](x), loop.prototypes).square()

    assert run.metrics[-1]["personal/loss"] == pytest.approx(personal_loss(loop.data, logits))
    # One client has a single class. Each sends its classes' prototypes, and a flag for each class.
    assert run.metrics[1]["comm/up_bytes"] == 8 * ((4 * classes + 1) * 6 + 5 * classes)
    assert run.metrics[1]["comm/down_bytes"] == 8 * 5 * classes * 6


def test_ifca():
    run = simulate(f"{uneven()} {MLP} algo=ifca algo.clusters=3 algo.patience=null rounds=3")
    loop, layout = Loop(run.experiment), run.experiment.network.layout
    models = [copy.deepcopy(loop.model) for _ in range(3)]
    for model, start in zip(models, run.states[0].server["models"], strict=True):
        model.load_state_dict(layout.views(start))
    assert run.states[0].server["models"][0].equal(run.states[0].weights)

    def best(client):
        x, y = rows_of(loop.data, client)
        return int(np.argmin([F.cross_entropy(model(x), y).item() for model in models]))

    used = set()
    for round in (1, 2, 3):
        members = {}
        for client in range(5):
            loop.model = models[cluster := best(client)]
            members.setdefault(cluster, {})[client] = loop.train(round, client)
        for cluster, trained in members.items():
            models[cluster] = weighted_mean([*trained.values()], loop.data.sizes[[*trained]])
        used |= members.keys()
    assert len(used) > 1
    for model, weights in zip(models, run.states[-1].server["models"], strict=True):
        assert_close(layout.views(weights), dict(model.state_dict()), 1e-12)
    expected = personal_loss(loop.data, lambda client, x: models[best(client)](x))
    assert run.metrics[-1]["personal/loss"] == pytest.approx(expected)
    assert run.metrics[1]["comm/down_bytes"] == 5 * 3 * layout.size * 8


def test_feddf():
    class FedDF(Loop):
        def round(self, round):
            super().round(round)
            x = torch.tensor(self.data.server.x)
            teacher = torch.stack([model(x) for model in self.previous.values()]).mean(0).detach()
            optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
            rng = seeds.generator(0, "shuffle", round, len(self.data.sizes))
            for _ in range(2):
                for batch in torch.tensor(rng.permutation(len(x))).split(5):
                    optimizer.zero_grad()
                    student, wanted = self.model(x[batch]).log_softmax(1), teacher[batch].softmax(1)
                    F.kl_div(student, wanted, reduction="batchmean").backward()
                    optimizer.step()

    distilling = "algo.distill_epochs=2 algo.distill_lr=0.01 algo.distill_batch_size=5"
    line = f"{uneven((23, 9, 16, 8))} {MLP} algo=feddf data.server_fraction=0.2 {distilling}"
    assert_equals_a_plain_loop(line, FedDF, rounds=2, tolerance=1e-8)


class HeteroFL(Loop):
    """Each client trains a really narrower module, whose tensors are slices of the whole one's."""

    rates, rolling = (1, 0.5, 0.3), False

    def narrow(self, rate, shift):
        model, slices, inputs, width = copy.deepcopy(self.model), {}, None, None
        layers = [item for item in model.named_modules() if hasattr(item[1], "weight")]
        for name, layer in layers:
            count = len(layer.weight)
            outputs = (torch.arange(math.ceil(rate * count)) + shift) % count
            outputs = torch.arange(count) if layer is layers[-1][1] else outputs
            slices[f"{name}.bias"] = slices[f"{name}.weight"] = (outputs,)
            if layer.weight.ndim > 1 and inputs is not None:
                positions = layer.weight.shape[1] // width
                columns = (inputs[:, None] * positions + torch.arange(positions)).flatten()
                slices[f"{name}.weight"] = (outputs[:, None], columns)
            if layer.weight.ndim > 1 and layer is not layers[-1][1]:
                layer.register_forward_hook(lambda _layer, _inputs, output: output / rate)
            layer.weight = nn.Parameter(layer.weight[slices[f"{name}.weight"]].detach())
            layer.bias = nn.Parameter(layer.bias[outputs].detach())
            inputs, width = outputs, count
        return model, slices

    def round(self, round):
        whole = self.model
        sums = {name: torch.zeros_like(value) for name, value in whole.state_dict().items()}
        counts, self.sent = copy.deepcopy(sums), 0
        for client in range(len(self.data.sizes)):
            rate = self.rates[client % len(self.rates)]
            self.model, slices = self.narrow(rate, round - 1 if self.rolling else 0)
            for name, value in self.train(round, client).state_dict().items():
                sums[name][slices[name]] += value
                counts[name][slices[name]] += 1
                self.sent += value.nbytes
            self.model = whole
        for name, value in whole.state_dict().items():
            value.copy_(torch.where(counts[name] > 0, sums[name] / counts[name], value))


def convolutions(input_shape, outputs):
    norm = nn.BatchNorm2d(5, track_running_stats=False)
    hidden = [nn.Conv2d(1, 5, 2), norm, nn.ReLU(), nn.Conv2d(5, 4, 2), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*hidden, nn.Linear(16, 7), nn.ReLU(), nn.Linear(7, outputs))


@pytest.mark.parametrize(("rates", "rolling"), [((1, 0.5, 0.3), False), ((0.5, 0.3), True)])
@pytest.mark.parametrize("model", ["mlp model.width=7", "custom"])
def test_heterofl_equals_training_narrower_modules(model, rates, rolling):
    kind = type("Rates", (HeteroFL,), {"rates": rates, "rolling": rolling})
    target = "model._target_=algorithms.test_plain_loops.convolutions" if model == "custom" else ""
    algo = f"algo=heterofl algo.rates=[{','.join(map(str, rates))}] algo.rolling={rolling}"
    line = f"{uneven(shape=(1, 4, 4))} {RECIPE} {HEAVY} model={model} {target} {algo}"
    run, loop = assert_equals_a_plain_loop(line, kind, rounds=3, tolerance=1e-10)
    assert run.metrics[1]["comm/up_bytes"] == run.metrics[1]["comm/down_bytes"] == loop.sent


def test_power_of_choice():
    line = f"{uneven((23, 9, 16, 3, 5, 12))} {MLP} participation=power_of_choice cohort=2"
    run = simulate(f"{line} participation.candidates=4 rounds=3")
    loop = Loop(simulate(f"{line} rounds=0").experiment)
    sizes = loop.data.sizes
    for round in (1, 2, 3):
        asked = seeds.generator(0, "cohort", round).choice(6, 4, False, sizes / sizes.sum())
        losses = {}
        for client in asked.tolist():
            x, y = rows_of(loop.data, client)
            losses[client] = F.cross_entropy(loop.model(x), y).item()
        worst = sorted(losses, key=losses.get)[-2:]
        loop.model = weighted_mean([loop.train(round, client) for client in worst], [1, 1])
    assert_close(run.model, dict(loop.model.state_dict()), 1e-12)
    model_bytes = run.states[0].weights.nbytes
    assert run.metrics[1]["comm/down_bytes"] == 4 * model_bytes
    assert run.metrics[1]["comm/up_bytes"] == 2 * model_bytes + 4 * 8


def test_fltrust():
    class FLTrust(Loop):
        def change_by(self, model):
            pairs = zip(self.model.parameters(), model.parameters(), strict=True)
            return torch.cat([(start - end).flatten() for start, end in pairs]).detach()

        def round(self, round):
            count = len(self.data.sizes)
            deltas = torch.stack([self.change_by(self.train(round, i)) for i in range(count)])
            deltas[[*self.faulty]] *= -3
            server = copy.deepcopy(self.model)
            x, y = torch.tensor(self.data.server.x), torch.tensor(self.data.server.y)
            optimizer = self.optimizer(server)
            for batch in self.steps(round, count, len(y)):
                optimizer.zero_grad()
                self.backward(server, x[batch], y[batch], count)
                optimizer.step()
            own = self.change_by(server)
            trust = F.cosine_similarity(deltas, own[None]).relu()
            assert 0 < trust.count_nonzero() < count
            step = trust @ (deltas * own.norm() / deltas.norm(dim=1, keepdim=True)) / trust.sum()
            theta = nn.utils.parameters_to_vector(self.model.parameters())
            nn.utils.vector_to_parameters(theta.detach() - step, self.model.parameters())

    line = f"{uneven((23, 9, 16, 8, 12))} {MLP} aggregate=fltrust data.server_fraction=0.2"
    line += " attack=sign_flip attack.scale=3"
    FLTrust.faulty = simulate(f"{line} rounds=0").experiment.parts["attack"].faulty
    assert_equals_a_plain_loop(line, FLTrust, rounds=2)


def test_fltrust_takes_no_step_if_it_trusts_nobody():
    line = f"{uneven((23, 30, 26))} aggregate=fltrust data.server_fraction=0.3 rounds=1"
    run = simulate(f"{line} attack=sign_flip attack.share=1")
    assert run.metrics[1]["aggregate/trust"] == 0
    assert run.states[1].weights.equal(run.states[0].weights)


def test_the_recipe_equals_torch():
    class Recipe(Loop):
        def backward(self, model, x, y, client):
            F.cross_entropy(model(x), y, label_smoothing=0.2).backward()

        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), self.lr, 0.7, nesterov=True)

        def round(self, round):
            self.lr = [0.05, 0.1, 0.01, 0.001][round - 1]
            super().round(round)

    line = f"{uneven()} {MLP} client.momentum=0.7 client.nesterov=true client.label_smoothing=0.2"
    line += " client.warmup_rounds=2 client.schedule=step client.milestones=[2,3]"
    assert_equals_a_plain_loop(line, Recipe, rounds=4)
    assert_equals_a_plain_loop(f"{line} engine.batch_clients=1", Recipe, rounds=4)


def test_fednova_counts_the_gradients_of_nesterovs_momentum():
    """With equal gradients in every step, the normalised delta is that gradient times the rate."""
    weight = nn.Parameter(torch.zeros((), dtype=torch.float64))
    optimizer = torch.optim.SGD([weight], 1, 0.6, nesterov=True)
    for _ in range(6):
        weight.grad = -torch.ones_like(weight)
        optimizer.step()
    line = f"{uneven([12])} {RECIPE} client.momentum=0.6 client.nesterov=true rounds=1"
    normalised = simulate(f"{line} algo=fednova compress=topk compress.fraction=1")
    ratio = simulate(line).metrics[1]["update/norm"] / normalised.metrics[1]["update/norm"]
    assert ratio == pytest.approx(weight.item())


@pytest.mark.parametrize(
    "method",
    [
        "algo=fedlc algo.tau=0",
        "algo=fedntd algo.beta=0",
        "algo=ifca algo.clusters=1",
        "algo=heterofl algo.rates=[1]",
        "algo=qfedavg algo.q=0",
        "algo=gossip algo.topology=complete",
    ],
)
def test_these_are_fedavg(method):
    line = f"{uneven()} {MLP} {HEAVY} rounds=3"
    run = simulate(f"{line} {method}")
    fedavg = simulate(f"{line} server.weighting={run.experiment.settings.server.weighting}")
    assert_close(run.model, fedavg.model, 1e-12)
