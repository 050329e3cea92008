"""The networks of two published results on MNIST. See configs/experiment/."""

from torch import nn


def opacus_cnn() -> nn.Module:
    """The network of Opacus's MNIST example, with 26,010 weights."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=3),
        nn.ReLU(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(512, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def heterofl_cnn(width: int) -> nn.Module:
    """HeteroFL's four convolutions. The first has `width` channels, and each doubles them."""
    sizes = [1, width, 2 * width, 4 * width, 8 * width]
    layers: list[nn.Module] = []
    for depth in range(4):
        convolution = nn.Conv2d(sizes[depth], sizes[depth + 1], 3, padding=1)
        norm = nn.BatchNorm2d(sizes[depth + 1], track_running_stats=False)
        pooling = nn.MaxPool2d(2) if depth < 3 else nn.AdaptiveAvgPool2d(1)
        layers += [convolution, norm, nn.ReLU(), pooling]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(sizes[-1], 10))
