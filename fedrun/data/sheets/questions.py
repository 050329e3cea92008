"""Ask about the columns that may spoil a split: repeating ids, and one that names the splits."""

from collections.abc import Collection

import numpy as np

from fedrun.data.examples import cuts_rows
from fedrun.data.sheets import keys
from fedrun.data.sheets.labelled import LabelledSheet
from fedrun.data.sheets.repeating_ids import RepeatingId, find_repeating_ids
from fedrun.data.sheets.sheet import setting_as_list


def ask_about_columns(
    rows: LabelledSheet, inputs: Collection[str], are_features: bool
) -> list[str]:
    """Record a problem for each column in doubt, and return their names.

    `inputs` are the columns that the model reads: a table's features, or its texts or images.
    """
    sheet, config = rows.sheet, rows.config
    others = [name for name in sheet.columns if name not in rows.roles]
    asked, is_held_out = [], rows.is_held_out
    for name in others if config.split is None else ():
        if keys.names_splits(sheet, name):
            asked.append(name)
            is_held_out = is_held_out | _ask_about_split_column(rows, name)
    if not rows.label or config.group is False:
        return asked
    candidates = [name for name in others if name not in asked]
    candidates = [name for name in candidates if are_features or name not in inputs]
    return asked + _ask_about_ids(rows, candidates, inputs if are_features else (), is_held_out)


def _ask_about_split_column(rows: LabelledSheet, name: str) -> np.ndarray:
    """Record the problem, and return a mask of the rows that the column holds out."""
    splits = keys.read_split_column(rows.sheet, name)
    text = f"{rows.sheet.where(name)} says which rows are for training and which are held out."
    anew = "To split the rows anew, set data.split=false."
    if (splits < 0).any():
        cells = rows.sheet.describe_cells(name, splits < 0)
        advice = "write train, val or test in each row, and name it as data.split"
        rows.findings.problem(f"{text} But {cells}. To follow it, {advice}. {anew}")
    else:
        advice = "name it as data.split, and it will not be a feature"
        rows.findings.problem(f"{text} To follow it, {advice}. {anew}", split=name)
    return splits > 0


def _ask_about_ids(
    rows: LabelledSheet, candidates: list[str], features: Collection[str], is_held_out: np.ndarray
) -> list[str]:
    sheet, config, client = rows.sheet, rows.config, rows.number_clients()[0]
    answered = set(sheet.find_all(config.categorical, "data.categorical"))
    if config.group:  # Beside a group, a column that is listed as a feature is a quantity.
        answered |= set(sheet.find_all(config.features, "data.features"))
    # A split by time is meant to test on known ids, as a forecast for each store is.
    needs_group = not config.group and not rows.time_columns
    if rows.client and config.split_by == "auto":
        candidates = [*candidates, rows.client]
    candidates = [name for name in candidates if name not in answered]
    candidates = [name for name in candidates if needs_group or name in features]
    found = find_repeating_ids(sheet, candidates, rows.label, client)

    prefers_clients = config.traits.holds_out_clients or config.protect is True
    by_client = client is not None and config.split_by == "auto" and prefers_clients
    is_cut_at_random = cuts_rows(config, rows.has_test_rows) and not by_client
    likely_groups = [
        column
        for column in found
        if needs_group and column.is_likely_group
        if column.name in features or is_cut_at_random or column.shared(is_held_out).any()
    ]
    group = max(likely_groups, key=lambda column: column.is_person, default=None)
    asked = [column for column in found if column is group or column.name in features]
    for column in asked:
        text = _question(rows, column, column.name in features)
        if column is not group:
            categorical = [*setting_as_list(config.categorical), column.name]
            rows.findings.problem(text, categorical=categorical)
        elif column.shared(is_held_out).all():
            _ask_about_shared_ids(rows, column, column.name in features)
        else:
            rows.findings.problem(text, group=column.name)
    return [column.name for column in asked]


def _question(rows: LabelledSheet, column: RepeatingId, is_feature: bool) -> str:
    text = (
        f"{rows.sheet.where(column.name)} looks like an id that repeats: it has {column.count:,} "
        f"values in {len(rows.sheet):,} rows. Rows that belong together, as a patient's visits do, "
        "must not be both trained and tested on. For such an id, set data.group"
    )
    if not is_feature:
        return f"{text}. If the rows are independent, set data.group=false."
    quantity = "list it in data.features" if rows.config.group else "set data.group=false"
    return (
        f"{text}, and it will not be a feature. If it is a category, such as a product, name it "
        f"in data.categorical. If it is a quantity, {quantity}."
    )


def _ask_about_shared_ids(rows: LabelledSheet, column: RepeatingId, is_feature: bool) -> None:
    """Here data.group would leave no training rows, so the given split must go or be accepted."""
    exclude = [*setting_as_list(rows.config.exclude), column.name]
    rows.findings.problem(
        f"{rows.sheet.where(column.name)} looks like an id that repeats, and every training row's "
        "id is also in the given held-out rows. So the scores would say nothing about new ids, "
        "such as new patients. For those, split anew with data.split=false and data.group. To "
        "accept the given split, set data.group=false.",
        group=False,
        **{"exclude": exclude} if is_feature else {},
    )
