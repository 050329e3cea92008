"""FedBN: Li et al., Federated Learning on Non-IID Features via Local Batch Normalization,
ICLR 2021.
"""

from torch import nn

from fedrun import Algorithm


def _is_norm(layer: nn.Module) -> bool:
    is_batch_or_instance_norm = hasattr(layer, "track_running_stats")
    return is_batch_or_instance_norm or isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)


class FedBN(Algorithm):
    """Runs FedAvg, but each client keeps its normalisation layers and their statistics."""

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        layers = model.named_modules()
        return [name for name, layer in layers if _is_norm(layer) and layer.state_dict()]
