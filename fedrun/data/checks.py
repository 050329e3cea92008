"""Refuse settings that the chosen data cannot follow."""

from fedrun.config.schema import Data, Settings
from fedrun.data.clients import partition
from fedrun.data.examples import Source
from fedrun.data.federated import FederatedData
from fedrun.errors import UsageError
from fedrun.parts import build


def check_sequences(settings: Settings) -> None:
    config = settings.data
    has_sequences = not config.is_built_in or "tokenizer" in config.declaration.settings
    if config.task == "next_token" and not has_sequences:
        raise UsageError(f"data={config.name} has no sequences. Use data=text or data=arrays.")
    is_ordered = config.task == "next_token" or settings.model.traits.brings_tokenizer
    if is_ordered and (config.unit_norm or (config.binary and config.task == "next_token")):
        raise UsageError("data.unit_norm and data.binary are for FL-NTK's models. Drop them.")


def check_split_settings(config: Data, source: Source) -> None:
    """Refuse a setting about splits that the reader has not acted on, since that would leak."""
    ignored = [
        f"data.{name}"
        for name in ("group", "time")
        if getattr(config, name) and getattr(source.train, name, None) is None
    ]
    for name in ("split", "test_path", "val_path", "window", "group_pattern"):
        is_declared = not config.is_built_in or name in config.declaration.settings
        is_unused = not is_declared or f"data.{name}" in build.unused_settings(config)
        if config.options.get(name) and is_unused:
            ignored.append(f"data.{name}")
    if ignored:
        raise UsageError(f"data={config.title} cannot split by {ignored[0]}. Drop that setting.")


def check_lazy_settings(settings: Settings, pooled: bool) -> None:
    config = settings.data
    method = partition.resolve(settings.partition, has_labels=True, has_clients=True)
    needs_all_rows = {
        f"partition={method.title}": not (method.is_built_in and method.traits.keeps_client_ids),
        f"algo={settings.algo.title}": pooled,
        "data.train_size": config.train_size,
        f"data.split_by={config.split_by}": config.split_by not in ("auto", "client"),
        "data.test_clients": config.test_clients,
        "data.public_fraction": config.public_fraction,
        "data.server_fraction": config.server_fraction,
        "data.unit_norm": config.unit_norm,
        "data.binary": config.binary,
    }
    for setting, is_set in needs_all_rows.items():
        if is_set:
            raise UsageError(
                f"data={config.name} is read client by client and is never whole in memory, "
                f"which {setting} needs. Drop that setting."
            )


def check_streamed_settings(data: FederatedData, settings: Settings) -> None:
    if data.items is None:
        return
    if settings.data.unit_norm or settings.data.binary or settings.ntk.follows_theorem:
        raise UsageError(
            "data.unit_norm, data.binary and FL-NTK's theorem need all rows in memory, and these "
            "are read as needed. Give arrays as x_train and y_train, with data.read_whole=true."
        )
    if (error := data.items.reader.shape_error) and settings.client.batch_size != 1:
        raise UsageError(f"{error} With client.batch_size=1, items may differ in shape.")
