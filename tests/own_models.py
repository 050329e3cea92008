"""Modules and losses as users write them, for the tests of tracing and of the compiled path."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fedrun


def random_chain(number, input_shape, outputs):
    """Up to two convolutions and three dense layers, with random sizes and options."""
    rng, layers = np.random.default_rng(number), []

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    def maybe(*choices):
        for layer in rng.permutation(np.array(choices, object)):
            if rng.random() < 0.7:
                layers.append(layer)

    def shape():
        return nn.Sequential(*layers)(torch.zeros(1, *input_shape)).shape[1:]

    for _ in range(number % 3):
        channels, *sides = shape()
        kernel = pair(1, min(5, *sides))
        stride = 1 if rng.random() < 0.7 else pair(1, 2)
        width = int(rng.choice([1, 3, 6, 8, 9, 16, 21]))
        layers.append(
            nn.Conv2d(channels, width, kernel, stride, pair(0, 2), bias=rng.random() < 0.8)
        )
        pooling = nn.MaxPool2d if rng.random() < 0.7 else nn.AvgPool2d
        size = pair(1, min(3, *shape()[1:]))
        maybe(
            nn.ReLU(rng.random() < 0.5), pooling(size, size if rng.random() < 0.7 else pair(1, 3))
        )
        if rng.random() < 0.3:
            layers.append(nn.Dropout(0.2))
    if layers and rng.random() < 0.2:
        layers.append(nn.AdaptiveAvgPool2d(1))
    layers.append(nn.Flatten())
    for _ in range(rng.integers(3)):
        layers.append(nn.Linear(shape()[0], int(rng.integers(1, 40)), bias=rng.random() < 0.8))
        maybe(nn.ReLU(), nn.Dropout(0.3))
    return nn.Sequential(*layers, nn.Linear(shape()[0], outputs, bias=rng.random() < 0.8))


class Tutorial(nn.Module):
    """For images of 2×8×8."""

    def __init__(self, outputs):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(2, 5, 3), nn.Dropout(0.1)
        self.hidden, self.head = nn.Linear(45, 7), nn.Linear(7, outputs)

    def features(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        return self.drop(F.relu(self.hidden(x.view(len(x), -1))))

    def forward(self, x):
        return self.head(self.features(x))


class LogProbabilities(Tutorial):
    def forward(self, x):
        return F.log_softmax(super().forward(x), dim=1)


class Squeezed(Tutorial):
    def __init__(self):
        super().__init__(1)

    def forward(self, x):
        return super().forward(x).squeeze(1)


class Dense(nn.Module):
    def __init__(self, input_shape, outputs, width=5):
        super().__init__()
        self.first = nn.Linear(int(np.prod(input_shape)), width)
        self.head = nn.Linear(width, outputs, bias=False)

    def hidden(self, x):
        return self.first(x.flatten(1)).relu_()

    def forward(self, x):
        return self.head(self.hidden(x))


class OneLayer(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)


class Residual(nn.Module):
    """It is no chain. Its maps suit Winograd's method, and its dense layer is wide."""

    def __init__(self, outputs):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(2, 64, 1), nn.Conv2d(64, 64, 3, padding=1)
        self.norm, self.wide = nn.BatchNorm2d(64), nn.Linear(4096, 32)
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.norm(self.conv(x)).tanh()
        return self.head(self.wide(x.view(x.size(0), -1)).relu_())


class Padded(nn.Sequential):
    """It takes images of any size, and its sizes are NumPy's integers."""

    def __init__(self, outputs, is_frozen=False):
        kernel = np.int64(3)
        conv = nn.Conv2d(2, 4, kernel, padding=kernel // 2).requires_grad_(not is_frozen)
        pooling = nn.AdaptiveAvgPool2d(1)
        super().__init__(conv, nn.ReLU(), pooling, nn.Flatten(), nn.Linear(4, outputs))


class WithEmbedding(Dense):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.projection = nn.Linear(5, 2**15)

    def forward(self, x):
        return {"logits": super().forward(x), "embedding": self.projection(self.hidden(x))}


class RectifyingHead(nn.Linear):
    def forward(self, x):
        return super().forward(x.relu())


def with_rectifying_head(outputs):
    return nn.Sequential(nn.Linear(6, 5), RectifyingHead(5, outputs))


class Centring(Dense):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Hooked(Dense):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.first.weight.register_hook(lambda gradient: gradient * 0.5)


class Stashing(Dense):
    def forward(self, x):
        self.latest = self.hidden(x)
        return self.head(self.latest)


LENGTHS = []


class Logging(Dense):
    def forward(self, x):
        LENGTHS.append(len(x))
        return super().forward(x)


class Branching(Dense):
    def forward(self, x):
        return super().forward(x if x.sum() < 1e3 else -x)


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Reversing(Dense):
    def forward(self, x):
        return self.head(_Reversal.apply(self.hidden(x)))


class Drawing(Dense):
    def forward(self, x):
        return self.head(F.dropout(self.hidden(x), 0.5, self.training))


RNG = np.random.default_rng(0)


class RarelyRandom(Dense):
    def forward(self, x):
        return super().forward(x) * (0 if RNG.random() > 1 - 1e-12 else 1)


class OtherForThree(Dense):
    def forward(self, x):
        return self.head(self.first(x.flatten(1))) if len(x) == 3 else super().forward(x)


class Switchable(Dense):
    is_linear = False

    def forward(self, x):
        return self.head(self.first(x.flatten(1))) if self.is_linear else super().forward(x)


class Switching(fedrun.Algorithm):
    """From round 2 on, it changes the model between its two calls of `train`."""

    def local_parameters(self, module, head):
        self._modules = [module]
        return []

    def client_update(self, clients):
        clients.train(1)
        self._modules[0].is_linear = clients.round > 1
        weights = clients.train(1)
        self._modules[0].is_linear = False
        return {"delta": clients.start - weights}


class Pulling(fedrun.Algorithm):
    """Pulls with a strength for each client, or for each weight, and adds an offset."""

    def __init__(self, by):
        self._by = by

    def client_update(self, clients):
        ramp = torch.linspace(0, 1, len(clients.start)).to(clients.start)
        strength = clients.sizes / 20 if self._by == "client" else ramp
        w = clients.train(pull=(strength, clients.weights * 0.9), offset=ramp / 50, average=True)
        return {"delta": clients.start - w}


class Unlabelling(fedrun.Algorithm):
    """Gives some rows the class that PyTorch's cross-entropy ignores."""

    def change_batch(self, batch):
        targets = batch.targets.clone()
        targets[1::3] = -100
        return batch.inputs, targets


def cross_entropy(outputs, targets):
    return F.cross_entropy(outputs, targets)


def smoothed(outputs, targets):
    return F.cross_entropy(outputs, targets, label_smoothing=0.1)


def doubled(outputs, targets):
    return 2 * F.cross_entropy(outputs, targets)


MODULES = []


class Remembered(Dense):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        MODULES.append(self)


def penalised(outputs, targets):
    return F.cross_entropy(outputs, targets) + 1e-6 * MODULES[-1].head.weight.square().sum()


def hardest_three(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none").topk(3).values.mean()


def squared(outputs, targets):
    return F.mse_loss(outputs, targets.to(outputs.dtype))


def images_dataset(seed):
    rng = np.random.default_rng(0)

    def dataset(size):
        labels = torch.arange(size) % 3
        return torch.utils.data.TensorDataset(
            torch.tensor(rng.normal(size=(size, 2, 8, 8))), labels
        )

    return {"train": {"a": dataset(13), "b": dataset(8), "c": dataset(8)}, "test": dataset(40)}


def one_client_with_other_images(seed):
    """That client lies between the items that fedrun samples."""
    rng = np.random.default_rng(0)

    def dataset(size, side):
        x = torch.tensor(rng.normal(size=(size, 2, side, side)))
        return torch.utils.data.TensorDataset(x, torch.arange(size) % 3)

    return {"train": {"a": dataset(2, 8), "b": dataset(2, 4), "c": dataset(200, 8)}}
