"""The ResNet-18 from the TensorFlow Federated code of the FedPA paper."""

import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.models.images import image_shape, use_channels_last
from fedrun.models.resnet import normalization


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv


def _activation(norm: str, channels: int) -> nn.Module:
    return nn.Sequential(normalization(norm, channels, eps=1e-3), nn.ReLU())


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: str, first: bool = False) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.Identity() if first else _activation(norm, inputs),
            _conv(inputs, outputs, 3, padding=1),
            _activation(norm, outputs),
            _conv(outputs, outputs, 3, padding=1),
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.append(_conv(inputs, outputs, 1))
            self.shortcut.append(normalization(norm, outputs, eps=1e-3))

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x) + self.shortcut(x)


class ResNet18TFF(nn.Module):
    """A pre-activation ResNet-18. Its stem and max-pool each downsample by 2; its blocks do not."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, norm: str) -> None:
        super().__init__()
        self.shape = image_shape("resnet18_tff", input_shape)
        norm = "group" if norm == "auto" else norm
        self.stem = nn.Sequential(_conv(self.shape[0], 64, 7, stride=2), _activation(norm, 64))
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        blocks = [PreActivationBlock(widths[i], widths[i + 1], norm, i == 0) for i in range(8)]
        self.blocks = nn.Sequential(*blocks)
        self.head = _activation(norm, 512)
        self.fc = nn.Linear(512, outputs)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)
        use_channels_last(self)

    def no_weight_decay(self) -> set[str]:
        return {name for name, p in self.named_parameters() if p.ndim == 1 and name != "fc.bias"}

    def forward(self, x: Tensor) -> Tensor:
        # TensorFlow pads more after than before. Zeros are safe padding for a pool after ReLU.
        x = self.stem(F.pad(x.view(-1, *self.shape), (2, 3, 2, 3)))
        x = F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2)
        return self.fc(self.head(self.blocks(x)).mean((2, 3)))
