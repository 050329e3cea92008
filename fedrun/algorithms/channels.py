"""Follow the channels of a network from layer to layer, to cut narrower models out of it."""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrun import Setup, UsageError

_MIXING = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_BY_CHANNEL = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


class Channels:
    """Takes the model for a chain of dense layers and convolutions, and checks that on noise."""

    def __init__(self, setup: Setup) -> None:
        self.layout = setup.layout
        self._layers = [item for item in setup.model.named_modules() if _is_trained(item[1])]
        for name, layer in self._layers:
            if not isinstance(layer, _MIXING + _BY_CHANNEL) or getattr(layer, "groups", 1) != 1:
                raise _cannot_follow(f"its layer '{name}' is a {type(layer).__name__}")
        if not self._is_chain(setup):
            raise _cannot_follow("its layers are no plain chain, in the order of their definition")

    def cut(self, rate: float, shift: int, like: Tensor) -> Tensor:
        """Return a factor for each weight, which turns the model into its sub-model of this rate.

        The sub-model has ⌈rate·C⌉ channels of each hidden layer, from the channel `shift` on. The
        factor is 0 outside it, and 1/rate in its hidden layers, which so divide their outputs.
        """
        factors = torch.zeros_like(like)
        views, inputs = self.layout.views(factors), None  # `inputs` marks the channels that arrive.
        for name, layer in self._layers:
            weight, bias = views[f"{name}.weight"], views.get(f"{name}.bias")
            outputs = torch.ones(len(weight), dtype=like.dtype, device=like.device)
            if isinstance(layer, _BY_CHANNEL):
                outputs = outputs if inputs is None else _spread(inputs, len(weight))
            elif name != self.layout.head:
                outputs[math.ceil(round(rate * len(outputs), 9)) :].zero_()
                outputs = outputs.roll(shift) / rate
            weight.copy_(outputs.view(-1, *[1] * (weight.ndim - 1)))
            if inputs is not None and weight.ndim > 1:
                weight.mul_(_spread(inputs, weight.shape[1]).view(-1, *[1] * (weight.ndim - 2)))
            if bias is not None:
                bias.copy_(outputs)
            inputs = outputs.sign()
        return factors

    @torch.no_grad()
    def _is_chain(self, setup: Setup) -> bool:
        """Return whether a sub-model's outputs ignore the channels that it lacks."""
        rng, dtype = torch.Generator().manual_seed(0), next(setup.model.parameters()).dtype
        x = torch.randn(8, *setup.input_shape, generator=rng, dtype=dtype)
        weights, noise = 0.1 * torch.randn(2, self.layout.size, generator=rng, dtype=dtype)
        try:
            sub_model = weights * self.cut(0.5, 1, weights).sign()
            disturbed = self.layout.views(sub_model.clone())
            for name, extra in self.layout.views(noise).items():
                is_lacking = disturbed[name].reshape(len(extra), -1).eq(0).all(1)
                disturbed[name][is_lacking] = extra[is_lacking]
            buffers = {name: buffer.clone() for name, buffer in setup.model.named_buffers()}
            was_training = setup.model.training
            setup.model.eval()
            alone, beside_noise = [
                functional_call(setup.model, named | buffers, x.clone())
                for named in (self.layout.views(sub_model), disturbed)
            ]
            setup.model.train(was_training)
            return torch.allclose(alone, beside_noise, rtol=1e-3, atol=1e-5)
        except (RuntimeError, TypeError, KeyError):  # The sizes do not fit those of a chain.
            return False


def _is_trained(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=False))


def _spread(channels: Tensor, features: int) -> Tensor:
    """Repeat each channel's value for all of its positions, as flattening a map orders them."""
    return channels[:, None].expand(-1, features // len(channels)).reshape(features)


def _cannot_follow(reason: str) -> UsageError:
    return UsageError(
        f"The model's channels cannot be followed, since {reason}. Narrower models can be cut "
        "from dense layers, convolutions, and BatchNorm with track_running_stats=False.",
        {"model": "mlp"},
    )
