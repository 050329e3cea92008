"""Make a batch of a Dataset's items, and tell its inputs from its targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from fedrun.config.schema import Data
from fedrun.data.sheets.sheet import setting_as_list
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import trees
from fedrun.support.trees import Tree

_USUAL_LABEL_KEYS = ("label", "labels")


@dataclass(frozen=True)
class Batcher:
    """Turns items into `(inputs, targets)`. Inputs without targets are their own targets."""

    config: Data
    collate: Callable[[list[Any]], Tree] | None = None

    def __call__(self, items: list[Any]) -> tuple[Tree, Tree]:
        if self.collate:
            batch = self.collate(items)
        else:
            batch = default_collate([self._without_unused_keys(item) for item in items])
        inputs, targets = self._separate(batch)
        if targets is not None:
            return inputs, targets
        if self.config.task == "next_token" and isinstance(inputs, Tensor):
            return inputs[:, :-1].clone(), inputs[:, 1:].clone()
        return inputs, trees.copy(inputs)  # A model may change its inputs.

    def only_input_key(self, item: Any) -> str | None:
        """Return the inputs' key, if this item's batch is a dict that has only one such key."""
        batch = self.collate([item]) if self.collate else item
        keys = self._input_keys(batch) if isinstance(batch, Mapping) else []
        return keys[0] if len(keys) == 1 else None

    def value_of(self, item: Any, setting: str) -> Any:
        """Return an item's "client", "group" or "time", under the key that this setting names."""
        if not isinstance(item, Mapping):
            found = trees.describe(item)
            raise UsageError(f"data.{setting} needs dict items, and this is {found}.")
        value = _look_up(item, str(getattr(self.config, setting)), f"data.{setting}")
        return value.item() if hasattr(value, "item") else value

    def _without_unused_keys(self, item: Any) -> Any:
        """Drop the keys that are not read, since their values may be impossible to batch."""
        if not isinstance(item, Mapping):
            return item
        used = self._input_keys(item) + self._target_keys(item)
        return {key: item[key] for key in used}

    def _separate(self, batch: Tree) -> tuple[Tree, Tree]:
        if isinstance(batch, Mapping):
            inputs = {key: batch[key] for key in self._input_keys(batch)}
            targets = [batch[key] for key in self._target_keys(batch)]
            return _unwrap(list(inputs.values()), inputs), _unwrap(targets, targets or None)
        if not isinstance(batch, list | tuple):
            return batch, None
        if len(batch) > 2:
            raise UsageError(
                f"it has {len(batch)} parts, and it is unclear which are the targets. Return "
                "(inputs, targets), such as ((a, b), y) or (x, (y, z)), or a dict with data.label."
            )
        return batch[0], batch[1] if len(batch) == 2 else None

    def _target_keys(self, item: Mapping[str, Any]) -> list[str]:
        config = self.config
        named = {"data.label": config.label, "data.event": config.event}
        for setting, key in named.items():
            if key is not None:
                _look_up(item, key, setting)
        label = [config.label] if config.label else [k for k in _USUAL_LABEL_KEYS if k in item][:1]
        return [*label, config.event] if config.event else label

    def _input_keys(self, item: Mapping[str, Any]) -> list[str]:
        chosen, targets = setting_as_list(self.config.features), self._target_keys(item)
        for key in chosen:
            _look_up(item, key, "data.features")
        others = *targets, self.config.client, self.config.group, self.config.time
        return chosen or [key for key in item if key not in others]


def _unwrap(values: list[Tree], several: Tree) -> Tree:
    return values[0] if len(values) == 1 else several


def _look_up(item: Mapping[str, Any], key: str, setting: str) -> Any:
    if key not in item:
        names = [*map(str, item)]
        hint = did_you_mean(str(key), names)
        raise UsageError(f"{setting}={key} is not among its keys, {', '.join(names)}.{hint}")
    return item[key]
