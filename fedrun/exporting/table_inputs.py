"""Prepare a table's columns in PyTorch operations, as `TableScaling` does in NumPy."""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedrun.config.schema import Data
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import signed_log
from fedrun.data.prepare.table import TableScaling
from fedrun.data.sheets.as_trained import respell
from fedrun.data.sheets.columns import WAS_MISSING
from fedrun.data.sheets.sheet import MISSING, setting_as_list
from fedrun.errors import UsageError
from fedrun.exporting.raw_inputs import EXAMPLE_ROWS, Preparing, RawInput
from fedrun.support import console

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class TableInputs(Preparing):
    """Takes one input for each column. With scaling by client, the last input names the client."""

    def __init__(
        self, scaling: TableScaling, preparation: Preparation, config: Data, site: str | None
    ) -> None:
        super().__init__()
        self._scaling, file_format = scaling, preparation.file_format
        described = file_format.columns or {}
        codes = setting_as_list(config.missing_values)
        self._missing_numbers = [float(code) for code in codes if _NUMBER.fullmatch(code)]
        self._values: dict[str, list[str | None]] = {}  # of each column's features
        means: dict[str, float] = {}
        for feature, mean in zip(scaling.features, scaling.mean, strict=True):
            self._values.setdefault(feature["column"], []).append(feature["value"])
            means.setdefault(feature["column"], mean)
        shape = (
            (EXAMPLE_ROWS, file_format.window["length"]) if file_format.window else (EXAMPLE_ROWS,)
        )
        self.inputs = []
        for name, values in self._values.items():
            if None in values:
                numbers = means[name] + torch.randn(shape, dtype=torch.float64)
                numbers[0] = math.nan
                meaning = _meaning_of_numbers(described.get(name, {}))
                self.inputs.append(RawInput(name, numbers, meaning=meaning))
            elif file_format.hashed:
                raise UsageError(
                    f"This private run hashes the texts of '{name}', which ONNX cannot do. Use "
                    "--format safetensors, or train with that column as numbers."
                )
            else:
                self.inputs.append(_text_input(name, values, shape, codes))

        clients = list(scaling.by_client) if site is None and config.client else []
        if scaling.by_client and site is None and not scaling.pooled:
            raise UsageError("This private run scales each client's rows apart. Add --client.")
        if clients:
            named = (name for name, how in described.items() if how["kind"] == "client")
            self.inputs.append(
                _text_input(next(named, config.client), clients, (EXAMPLE_ROWS,), [])
            )
        elif scaling.by_client and site is None:
            console.warn(
                "The run scaled by client. Without --client, all clients' rows set the scale."
            )
        # The last row serves a client that has none of its own.
        statistics = [scaling.by_client.get(name or "", {}) for name in [*clients, site]]
        self._fill, self._mean, self._std = (
            torch.tensor(
                [of.get(key, vars(scaling)[key]) for of in statistics], dtype=torch.float64
            )
            for key in ("fill", "mean", "std")
        )

    def forward(self, *columns: Tensor) -> Tensor:
        scaling = self._scaling
        x = torch.cat(list(map(self._encode, columns, self._values.values())), -1)
        fill, mean, std = self._fill, self._mean, self._std
        if len(columns) > len(self._values):
            clients = torch.where(columns[-1] < 0, len(fill) - 1, columns[-1])
            clients = clients[:, None] if x.ndim == 3 else clients
            fill, mean, std = fill[clients], mean[clients], std[clients]
        x = torch.where(x.isfinite(), x, fill)
        if scaling.log:
            x = torch.where(torch.tensor(scaling.log), signed_log(x), x)
        x = ((x - mean) / std).float()
        if scaling.frequencies:
            is_number = [feature["value"] is None for feature in scaling.features]
            numbers = x[..., [at for at, number in enumerate(is_number) if number]]
            others = [at for at, number in enumerate(is_number) if not number]
            angles = torch.cat([numbers * factor for factor in scaling.frequencies], -1)
            x = torch.cat([angles.sin(), angles.cos(), *([x[..., others]] if others else [])], -1)
        return x.reshape(-1, *scaling.shape or ())

    def _encode(self, column: Tensor, values: list[str | None]) -> Tensor:
        if None not in values:
            return (column[..., None] == torch.arange(len(values))).double()
        for code in self._missing_numbers:
            column = column.masked_fill(column == column.new_tensor(code), math.nan)
        is_missing = (~column.isfinite()).double()
        return torch.stack([column if value is None else is_missing for value in values], -1)


def _text_input(name: str, known: list[Any], shape: tuple[int, ...], codes: list[str]) -> RawInput:
    """Describe the input for a column of categories, with the number that each text stands for.

    ONNX matches texts exactly, so spellings such as "TRUE" for "True" need entries of their own.
    """
    numbers = {text: number for number, text in enumerate(known)}
    spellings = _in_all_cases([*known, *(f"{text}.0" for text in known if text.isdecimal())])
    pairs = zip(spellings, respell(spellings, known), strict=True)
    numbers = {text: numbers[meant] for text, meant in pairs if meant in numbers} | numbers
    if WAS_MISSING in numbers:
        numbers = (
            dict.fromkeys(_in_all_cases([*MISSING, "NaN", *codes]), numbers[WAS_MISSING]) | numbers
        )
    listed = ", ".join(f'"{text}"' for text in known[:20]) + (", …" if known[20:] else "")
    example = torch.randint(-1, len(known), shape)
    return RawInput(name, example, numbers=numbers, meaning=f"one of {listed}")


def _in_all_cases(texts: Iterable[str]) -> list[str]:
    return [form for text in texts for form in (text, text.lower(), text.upper(), text.title())]


def _meaning_of_numbers(described: dict[str, Any]) -> str:
    if described.get("kind") == "date":
        return "days since 1970, or NaN"
    unit = described.get("sign") or described.get("form")
    return f"a number in {unit}, or NaN" if unit else "a number, or NaN"
