"""U-Net (Ronneberger, Fischer and Brox, MICCAI 2015), with padded convolutions and GroupNorm."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.models.images import image_shape, use_channels_last
from fedrun.models.resnet import VmapGroupNorm
from fedrun.models.small import check_size


class UNet(nn.Module):
    """Halves the image `depth` times, and doubles its channels each time, starting from `width`."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.shape = image_shape("unet", input_shape)
        check_size(32 * (width * 2**depth) ** 2, f"model.width={width:,} at model.depth={depth}")
        channels = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([self.shape[0], *channels]))
        self.up = nn.ModuleList(_block(3 * count, count) for count in reversed(channels[:-1]))
        self.head = nn.Conv2d(width, outputs, 1)
        use_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.down[0](x if x.ndim == 4 else x[:, None]), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(F.max_pool2d(x, 2, ceil_mode=True))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:])], 1))
        return self.head(x)


def _block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, VmapGroupNorm(1, outputs), nn.ReLU()]
    return nn.Sequential(*layers)
