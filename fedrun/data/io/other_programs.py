"""Refuse the files of Stata, SPSS, MATLAB and the like, with a line that converts them."""

import shlex
from pathlib import Path

from fedrun.errors import UsageError

_FROM_PANDAS = "import pandas; pandas.{reader}.to_parquet({{new!r}})"
# By suffix: the format's name, the Python code that converts it, and the packages that it needs.
_FORMATS = {
    ".dta": ("Stata", _FROM_PANDAS.format(reader="read_stata({old!r})"), "pandas"),
    ".sav": ("SPSS", _FROM_PANDAS.format(reader="read_spss({old!r})"), "pandas pyreadstat"),
    ".sas7bdat": (
        "SAS",
        _FROM_PANDAS.format(reader="read_sas({old!r}, encoding='infer')"),
        "pandas",
    ),
    ".xpt": ("SAS", _FROM_PANDAS.format(reader="read_sas({old!r}, encoding='latin1')"), "pandas"),
    ".feather": ("Feather", _FROM_PANDAS.format(reader="read_feather({old!r})"), "pandas"),
    ".rds": ("R", "import pyreadr; pyreadr.read_r({old!r})[None].to_parquet({new!r})", "pyreadr"),
}
_FORMATS[".zsav"] = _FORMATS[".sav"]
_FROM_MATLAB = (
    "import numpy, scipy.io; m = scipy.io.loadmat({old!r}); "
    "numpy.savez({new!r}, x_train=m['X'], y_train=m['y'].ravel())"
)


def refuse_if_foreign(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".mat":
        raise UsageError(
            f"{path} is a MATLAB file, which fedrun does not read. Convert it for data=arrays, "
            f"with your variables' names in place of X and y:\n{_line(_FROM_MATLAB, path, '.npz')}"
        )
    if suffix in _FORMATS:
        name, code, packages = _FORMATS[suffix]
        raise UsageError(
            f"{path} is in the format of {name}, which fedrun does not read. After pip install "
            f"{packages}, convert it for data=table:\n{_line(code, path, '.parquet')}"
        )


def _line(code: str, path: Path, suffix: str) -> str:
    """The new name keeps the old suffix too, so that it replaces no file of the user's."""
    code = code.format(old=str(path), new=f"{path}{suffix}")
    is_plain = not set(code) & set('"$`\\!')
    return f'  python -c "{code}"' if is_plain else f"  python -c {shlex.quote(code)}"
