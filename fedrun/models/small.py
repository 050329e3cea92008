"""The linear model, the perceptrons and the small convolutional networks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.models.images import image_shape, use_channels_last
from fedrun.models.kernels import winograd
from fedrun.support import limits


class Linear(nn.Module):
    """Logistic, multi-label or linear regression, with all weights starting at zero."""

    def __init__(self, features: int, outputs: int, bias: bool) -> None:
        super().__init__()
        # The weights are stored feature by feature, so a sparse input reads contiguous memory.
        self.weight = nn.Parameter(torch.zeros(features, outputs).T)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.flatten(1), self.weight, self.bias)


def linear(input_shape: tuple[int, ...], outputs: int, bias: bool) -> nn.Module:
    check_size(math.prod(input_shape) * outputs, "model=lr on this data")
    return Linear(math.prod(input_shape), outputs, bias)


class Logit(nn.Linear):
    """Logistic regression in which the logit of the first class is fixed at 0."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__(math.prod(input_shape), max(outputs - 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(super().forward(input.flatten(1)), (1, 0))


def mlp(input_shape: tuple[int, ...], outputs: int, width: int) -> nn.Module:
    check_size((math.prod(input_shape) + width + outputs) * width, f"model.width={width:,}")
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


class TwoLayer(nn.Module):
    """FL-NTK's network: f(x) = m^(−1/2) Σᵣ aᵣ ReLU(uᵣ·x), with the signs aᵣ fixed."""

    def __init__(
        self, input_shape: tuple[int, ...], outputs: int, width: int, scale: float
    ) -> None:
        super().__init__()
        features = math.prod(input_shape)
        check_size((features + outputs) * width, f"model.width={width:,}")
        self.u = nn.Parameter(scale * torch.randn(width, features))
        self.a = nn.Parameter(torch.randint(2, (outputs, width)) * 2.0 - 1, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x.flatten(1), self.u).relu(), self.a) / len(self.u) ** 0.5


class CNN(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        channels, height, width = self.shape = image_shape("cnn", input_shape, min_side=6)
        check_size(16 * 128 * height * width, f"model=cnn on {height}×{width} pixels")
        self.conv1 = nn.Conv2d(channels, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.dropout1 = nn.Dropout(0.25)
        self.fc1 = nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128)
        self.dropout2 = nn.Dropout(0.5)
        self.fc2 = nn.Linear(128, outputs)
        use_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        x = winograd.convolve_and_pool(self.conv1(x.view(-1, *self.shape)).relu_(), self.conv2)
        # ReLU commutes with max-pooling, and has a quarter of the work after it.
        x = self.dropout1(x.flatten(1).relu())
        return self.fc2(self.dropout2(self.fc1(x).relu()))


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max-pooling, as in NIID-Bench."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        channels, height, width = self.shape = image_shape("lenet", input_shape, min_side=16)
        check_size(120 * height * width, f"model=lenet on {height}×{width} pixels")
        self.conv1 = nn.Conv2d(channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * (height // 4 - 3) * (width // 4 - 3), 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, outputs)
        use_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv1(x.view(-1, *self.shape)), 2).relu()
        x = F.max_pool2d(self.conv2(x), 2).relu()
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


def check_size(weights: int, what: str) -> None:
    """Check that a model fits in memory. A round holds about eight copies of its 4-byte weights."""
    limits.check_fits(32 * weights, f"{what}, with {weights:,} weights,")
