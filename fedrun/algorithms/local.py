"""The baseline in which each client trains alone."""

from torch import nn

from fedrun import Algorithm


class Local(Algorithm):
    def local_parameters(self, model: nn.Module, head: str) -> list[str]:
        return [""]  # The whole model stays on the client, so nothing is sent or averaged.
