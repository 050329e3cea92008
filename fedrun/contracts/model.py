"""Hooks for a model that needs more than to be built, such as one whose weights come from files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config.schema import Settings
from fedrun.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from fedrun.data.examples import Source
    from fedrun.data.federated import FederatedData
    from fedrun.data.prepare.preparation import Preparation
    from fedrun.data.prepare.tokenizers import Tokenizer
    from fedrun.runs.stored_run import StoredRun

MODEL_FILES = "pretrained"  # the key of the model files' fingerprint in a run's record
START_WEIGHTS = "weights"  # the same for the file that model.weights names


class ModelHooks:
    """A model names its subclass in the trait `hooks`. The hooks are listed in calling order."""

    def choose_recipe(self, config: Mapping[str, Any]) -> str | None:
        """Return the file of configs/model_recipe/ that suits the composed settings, if any."""
        return None

    def restore_settings(
        self, settings: Settings, stored: Settings, preparation: dict[str, Any]
    ) -> Settings:
        """Return the settings with the choices that a stored run made when it began."""
        return settings

    def prepare_inputs(self, source: "Source", settings: Settings) -> "Source":
        """Return the data in the form that the model expects. Texts are tokenized afterwards."""
        return source

    def tokenizer(self, source: "Source", settings: Settings) -> "Tokenizer | None":
        """Return the model's tokenizer, or None to let data.tokenizer choose one."""
        return None

    def fingerprint_files(self, settings: Settings, preparation: "Preparation") -> str | None:
        """Return a fingerprint of the files that the model's first weights are read from."""
        return None

    def prepare_training(
        self, module: "nn.Module", data: "FederatedData", settings: Settings
    ) -> tuple["nn.Module", "FederatedData", bool]:
        """Return the module to train, its data, and whether fedrun's tests cover that module."""
        model = settings.model
        return module, data, model.is_built_in and not model.traits.is_from_library

    def finish_module(self, module: "nn.Module", preparation: "Preparation") -> None:
        """Make a module that has loaded a run's weights ready to predict."""

    def has_adapter(self, settings: Settings, task: str) -> bool:
        """Return whether a finished run's folder should hold an exported adapter."""
        return False

    def export(self, run: "StoredRun", module: "nn.Module", folder: Path, merge: bool) -> None:
        """Write the module in the format of the library that it came from."""
        raise UsageError(
            "Only model=pretrained has a library's form. Add --format onnx or --format safetensors."
        )
