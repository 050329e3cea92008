"""Tell an algorithm about the model and the data, through its hook `set_up`."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Setup
from fedrun.contracts.layout import Layout
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.sheets.formats import detect_encoding
from fedrun.engine.network.layers import convert_to_logits
from fedrun.errors import UsageError
from fedrun.parts import build
from fedrun.support import seeds

ALGORITHM_FILES = "algo files"  # the key of their fingerprint in a run's record


def build_model(
    settings: Settings, preparation: Preparation, seed: int, start: int = 0
) -> nn.Module:
    """Build the model. Each `start` above 0 gives it other random weights."""
    seeds.seed_globally(seed, "model", start)
    module = build.build(settings.model, nn.Module, **preparation.model_arguments)
    if not settings.model.is_built_in:
        convert_to_logits(module, settings.model.ends_in)
    return module


def make_setup(
    settings: Settings,
    preparation: Preparation,
    module: nn.Module,
    *,
    head: str,
    classes: int,
    clients: int,
    has_server_rows: bool,
    on_read: Callable[[str], object] = len,  # is given the content of each file that is read
) -> Setup:
    layout = Layout(module, head)

    def random_weights(number: int) -> Tensor:
        """Take each weight from a new model, unless the run's model has another shape there."""
        other = own = dict(module.named_parameters())
        if not build.applied_by_fedrun(settings.model, "weights"):  # Such a start is not random.
            other = dict(
                build_model(settings, preparation, settings.seed, number).named_parameters()
            )
        with torch.no_grad():
            chosen = {k: other[k].to(v) if _is_like(other.get(k), v) else v for k, v in own.items()}
            return layout.flatten(chosen)

    def read_text(path: str) -> str:
        try:
            content = Path(path).expanduser().read_bytes()
            text = content.decode(detect_encoding(content) or "utf-8")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"The algorithm cannot read {path}: {error}.") from None
        on_read(text)
        return text

    return Setup(
        settings=settings,
        model=module,
        layout=layout,
        task=preparation.task,
        input_shape=tuple(preparation.input_shape),
        classes=classes if preparation.task == "multiclass" and classes > 1 else 0,
        clients=preparation.clients or [str(number) for number in range(clients)],
        has_server_rows=has_server_rows,
        random_weights=random_weights,
        read_text=read_text,
    )


def _is_like(other: Tensor | None, own: Tensor) -> bool:
    return other is not None and other.shape == own.shape
