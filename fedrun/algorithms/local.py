"""The baseline in which each client trains alone."""

from torch import nn

from fedrun import Algorithm


class Local(Algorithm):
    """Keeps the whole model on each client, so that nothing is sent or averaged."""

    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        return [""]
