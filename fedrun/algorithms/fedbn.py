"""FedBN: Li et al., Federated Learning on Non-IID Features via Local Batch Normalization,
ICLR 2021.
"""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fedrun import Algorithm

_NORMS = _NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm


class FedBN(Algorithm):
    """Runs FedAvg, but each client keeps its normalisation layers and their statistics."""

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        layers = model.named_modules()
        return [name for name, layer in layers if isinstance(layer, _NORMS) and layer.state_dict()]
