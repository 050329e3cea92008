"""The inputs of an exported model, and the base of the modules that prepare them."""

from typing import NamedTuple

from torch import Tensor, nn

EXAMPLE_ROWS = 5


class RawInput(NamedTuple):
    name: str
    example: Tensor  # for `EXAMPLE_ROWS` rows
    free_axes: tuple[str, ...] = ("batch",)  # the names of the first axes, which have any length
    # If set, the graph takes texts. The module gets their numbers here, and -1 for other texts.
    numbers: dict[str, int] | None = None
    meaning: str = ""


class Preparing(nn.Module):
    """Its `forward` takes a tensor for each of the `inputs`, and returns the model's inputs."""

    inputs: list[RawInput]
