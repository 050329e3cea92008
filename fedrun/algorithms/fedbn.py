"""FedBN: Li et al., Federated Learning on Non-IID Features via Local Batch Normalization,
ICLR 2021.
"""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fedrun import Algorithm

_NORMS = _NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm


class FedBN(Algorithm):
    """FedAvg, but the normalisation layers stay with the client, with their statistics."""

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        layers = model.named_modules()
        return [name for name, own in layers if isinstance(own, _NORMS) and own.state_dict()]
