"""ResNet-18 with torchvision's layer names, and the CIFAR ResNet-56 (He et al., CVPR 2016)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fedrun.errors import UsageError
from fedrun.models.images import image_shape, use_channels_last
from fedrun.models.kernels.patch_conv import SMALL_MAP_SIDE, PatchConv, SmallMapConv, output_size
from fedrun.support.private_torch import is_under_vmap

Size = tuple[int, int]


class VmapGroupNorm(nn.GroupNorm):
    """Replace `nn.GroupNorm` under `vmap`, where it is slow on GPUs and can fail in torch 2.9."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_under_vmap(input):
            return super().forward(input)
        pixels = input.permute(0, 2, 3, 1)
        groups = pixels.flatten(1, 2).unflatten(2, (self.num_groups, -1)).transpose(1, 2)
        normalized = F.layer_norm(groups, groups.shape[2:], eps=self.eps).transpose(1, 2)
        maps = normalized.reshape(pixels.shape).permute(0, 3, 1, 2)
        return maps.mul(self.weight[:, None, None]).add_(self.bias[:, None, None])


class VmapBatchNorm(nn.BatchNorm2d):
    """Flatten the feature map under `vmap`, where CUDA's BatchNorm fails on channels-last."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_under_vmap(input):
            return super().forward(input)
        # Under vmap, the CPU's kernel refuses bf16 inputs with float32 statistics.
        x = input.to(self.weight.dtype) if input.is_cpu else input
        return super().forward(x.flatten(2)).reshape(input.shape).to(input.dtype)

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any number of axes, because `forward` may flatten the input."""


def normalization(kind: str, channels: int, eps: float = 1e-5) -> nn.GroupNorm | nn.BatchNorm2d:
    return VmapGroupNorm(2, channels, eps) if kind == "group" else VmapBatchNorm(channels, eps)


def convolution(inputs: int, outputs: int, kernel: int, stride: int, size: Size) -> nn.Module:
    """Return a padded convolution without bias, in the fastest form for inputs of this size."""
    side = max(output_size(size, stride))
    conv_class = SmallMapConv if side <= SMALL_MAP_SIDE else nn.Conv2d
    conv = conv_class(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return PatchConv(conv, size) if side <= 3 else conv


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, size: Size, norm: str) -> None:
        super().__init__()
        self.conv1 = convolution(inputs, outputs, 3, stride, size)
        self.bn1 = normalization(norm, outputs)
        self.conv2 = convolution(outputs, outputs, 3, 1, output_size(size, stride))
        self.bn2 = normalization(norm, outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.append(convolution(inputs, outputs, 1, stride, size))
            self.downsample.append(normalization(norm, outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


def _stage(inputs: int, outputs: int, blocks: int, size: Size, norm: str) -> tuple[nn.Module, Size]:
    """Return a sequence of blocks and its output size, which is halved if it adds channels."""
    stride = 1 if inputs == outputs else 2
    new_size = output_size(size, stride)
    first = BasicBlock(inputs, outputs, stride, size, norm)
    rest = (BasicBlock(outputs, outputs, 1, new_size, norm) for _ in range(blocks - 1))
    return nn.Sequential(first, *rest), new_size


class ResNet18(nn.Module):
    """The ImageNet ResNet-18. Each residual branch starts with an output of zero."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, norm: str) -> None:
        super().__init__()
        self.shape = image_shape("resnet18", input_shape)
        size = self.shape[1:]
        norm = "group" if norm == "auto" else norm
        self.conv1 = convolution(self.shape[0], 64, 7, 2, size)
        self.bn1 = normalization(norm, 64)
        self.layer1, size = _stage(64, 64, 2, output_size(size, 4), norm)
        self.layer2, size = _stage(64, 128, 2, size, norm)
        self.layer3, size = _stage(128, 256, 2, size, norm)
        self.layer4, size = _stage(256, 512, 2, size, norm)
        self.fc = nn.Linear(512, outputs)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)
        for block in self.modules():
            if isinstance(block, BasicBlock):
                nn.init.zeros_(block.bn2.weight)
        use_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x.view(-1, *self.shape))), 3, 2, 1).relu()
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class CifarResNet(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int, norm: str, depth: int) -> None:
        super().__init__()
        if depth % 6 != 2:
            raise UsageError(f"model.depth={depth} must be 6n + 2, such as 8, 20 or 56.")
        self.shape = image_shape("resnet56", input_shape)
        size = self.shape[1:]
        norm = "batch" if norm == "auto" else norm
        self.conv1 = convolution(self.shape[0], 16, 3, 1, size)
        self.bn1 = normalization(norm, 16)
        self.layer1, size = _stage(16, 16, depth // 6, size, norm)
        self.layer2, size = _stage(16, 32, depth // 6, size, norm)
        self.layer3, size = _stage(32, 64, depth // 6, size, norm)
        self.fc = nn.Linear(64, outputs)
        use_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x.view(-1, *self.shape))).relu_()
        return self.fc(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))
