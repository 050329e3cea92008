"""Call the user's loader, which gives arrays or Datasets."""

from collections.abc import Mapping

from fedrun.config.schema import Data
from fedrun.data.datasets.source import from_datasets
from fedrun.data.examples import Source
from fedrun.data.io.array_files import names_arrays
from fedrun.data.readers.arrays import from_arrays
from fedrun.parts import build
from fedrun.support import seeds


def from_loader(config: Data, seed: int, loaders: int | str) -> Source:
    build.load(config)  # The import may draw random numbers, so it comes before the seeding.
    seeds.seed_globally(seed, "data")
    path = {"path": config.path} if config.path else {}
    loaded = build.call(config, seed=seed, **path)
    config = build.as_applied_by_fedrun(config)
    if isinstance(loaded, Mapping) and names_arrays(loaded):
        return from_arrays(loaded, config, str(config._target_))
    return from_datasets(loaded, config, loaders)
