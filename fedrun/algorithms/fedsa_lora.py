"""FedSA-LoRA: Guo et al., Selective Aggregation for Low-Rank Adaptation in Federated Learning,
ICLR 2025.
"""

from torch import nn

from fedrun import Algorithm, UsageError


class FedSALoRA(Algorithm):
    """Averages only LoRA's matrices A. Each client keeps its matrices B, and its head."""

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        local = [name for name in trained if not _is_matrix_a(name)]
        if local == trained:
            raise UsageError(
                "FedSA-LoRA needs a model that trains LoRA's A, in parameters named lora_A.",
                {"model": "pretrained", "model.tune": "lora", "model.freeze_a": False},
            )
        return local


def _is_matrix_a(name: str) -> bool:
    return bool({"lora_a", "lora_embedding_a"} & set(name.lower().split(".")))
