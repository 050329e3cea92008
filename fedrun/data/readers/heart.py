"""Read UCI Heart Disease, prepared and split as in FLamby (Ogier du Terrail et al.)."""

from pathlib import Path

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.examples import Examples, Source
from fedrun.data.io.download import Remote, download
from fedrun.errors import UsageError

HOME = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/"
MD5 = {
    "cleveland": "2d91a8ff69cfd9616aa47b59d6f843db",
    "hungarian": "22e96bee155b5973568101c93b3705f6",
    "switzerland": "9a87f7577310b3917730d06ba9349e20",
    "va": "4249d03ca7711e84f4444768c9426170",
}


def heart_disease(config: Data) -> Source:
    hospitals = [_split(_locate(name, config), client) for client, name in enumerate(MD5)]
    splits = []
    for parts in zip(*hospitals, strict=True):
        x, y, client = map(np.concatenate, zip(*parts, strict=True))
        splits.append(Examples(x, y, client, list(MD5)))
    return Source("multiclass", [0, 1], splits[0], splits[1], remark="FLamby's split")


def _locate(hospital: str, config: Data) -> Path:
    remote = Remote(f"{HOME}processed.{hospital}.data", f"md5:{MD5[hospital]}")
    if config.path is None:
        return download(remote, "heart_disease")
    if not remote.matches_file(path := Path(config.path, remote.name)):
        raise UsageError(
            f"{path} is missing, or is not UCI's file. FLamby's split needs the four originals; "
            "data=table reads any others."
        )
    return path


def _split(path: Path, client: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return one hospital's training and test rows, both standardised by its training rows."""
    from sklearn.model_selection import train_test_split

    rows = np.genfromtxt(path, delimiter=",", usecols=[*range(10), 13])
    rows = rows[~np.isnan(rows).any(1)]
    pain, cardiogram = rows[:, [2]] == [2, 3, 4], rows[:, [6]] == [1, 2]
    x = np.c_[rows[:, [0, 1, 3, 4, 5, 7, 8, 9]], pain, cardiogram]
    y = (rows[:, -1] > 0).astype(int)
    strata = y if np.bincount(y).min() > 2 else None
    parts = train_test_split(
        np.arange(len(y)), train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata
    )
    mean, std = x[parts[0]].mean(0), x[parts[0]].std(0, ddof=1)
    x = (x - mean) / np.where(std > 0, std, 1)
    return [(x[part], y[part], np.full(len(part), client)) for part in map(np.sort, parts)]
