"""fedrun data=custom data._target_=loaders.blobs +data.sites=8"""

import numpy as np


def blobs(seed: int, sites: int = 12) -> dict[str, np.ndarray]:
    """Synthetic: three classes, measured at sites whose instruments are each a little off."""
    rng = np.random.default_rng(seed)
    site = rng.integers(sites, size=2000)
    y = rng.integers(3, size=2000)
    x = 3 * np.eye(3)[y] + rng.normal(0, 0.5, (sites, 3))[site] + rng.normal(size=(2000, 3))
    return {"x_train": x, "y_train": y, "client_train": site}
