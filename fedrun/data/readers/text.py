"""Read texts from a table, with their labels unless the next token is to be predicted."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.data.clients.overlap import find_overlap
from fedrun.data.examples import Source
from fedrun.data.prepare import chat, words
from fedrun.data.sheets.labelled import LabelledSheet
from fedrun.data.sheets.parsing import parse_files, to_source
from fedrun.data.sheets.questions import ask_about_columns
from fedrun.data.sheets.sheet import Sheet, matches
from fedrun.data.sheets.targets import parse_list
from fedrun.errors import UsageError

_MESSAGES = r"""^\[\s*\{.*["'](role|from)["']\s*:"""
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{6}"


def text(config: Data) -> Source:
    if re.search(r"(?i)\.xml(\.\w+)?$", config.path or ""):
        config = config.with_options(
            text=config.text or ["Body", "Title"],
            label=config.label or "Tags",
            client=config.client or "OwnerUserId",
        )
    if chat.columns_of(config):
        parsed = parse_files(config, _parse_conversations)
        source = to_source(parsed, config)
        file_format = replace(source.file_format, text_columns=parsed["text_columns"])
        return replace(source, texts=parsed["texts"], file_format=file_format)
    if config.task == "next_token" and config.label and not config.verbatim:
        raise UsageError(
            f"The next token's targets come from the text, so data.label={config.label} would be "
            "ignored. Drop it or, for instruction tuning, name the two columns as data.prompt and "
            "data.response, with model=pretrained.",
            {"data.text": None, "data.label": None, "data.prompt": config.text or "text"}
            | {"data.response": config.label, "model": "pretrained"},
        )
    is_bag = config.tokenizer == "bag"  # Word counts are slow to compute, so they are cached.
    parsed = parse_files(config, _parse_word_counts if is_bag else _parse_texts)
    source = to_source(parsed, config)
    if is_bag:
        source = replace(source, overlap=parsed["overlap"])
        pattern, counted = parsed["token_pattern"], parsed["words"]
        source = source.with_step(words.BagOfWords(pattern, counted, config.max_words, config.path))
    file_format = replace(source.file_format, text_columns=parsed["text_columns"])
    return replace(source, texts=parsed.get("texts"), file_format=file_format)


def join_texts(sheet: Sheet, names: list[str]) -> list[str]:
    """Join these columns into one text per row. A cell may hold its text as a list of words."""
    columns = []
    for name in names:
        text = sheet.text(name)
        is_split = matches(text, r'^(\[(".*")?\])?$').all()
        cells = text.to_pylist()
        columns.append([" ".join(parse_list(cell)) for cell in cells] if is_split else cells)
    return [" ".join(row) for row in zip(*columns, strict=True)]


def _parse_texts(rows: LabelledSheet) -> dict[str, Any]:
    sheet, findings = rows.sheet, rows.findings
    names = sheet.find_all(rows.config.text or "text", "data.text")
    for name in set(names) & set(rows.special_columns):
        findings.problem(f"'{name}' is the {rows.roles[name]}. Take it out of data.text.")
    ask_about_columns(rows, names, are_features=False)
    for name in names if rows.config.task == "next_token" and not rows.config.verbatim else ():
        if matches(sheet.text(name), _MESSAGES).mean() > 0.5:
            raise UsageError(
                f"{sheet.where(name)} holds conversations, whose JSON would be learnt as text.",
                {"data.text": None, "data.messages": name, "model": "pretrained"},
            )
    parsed = rows.encode_labels()
    is_by_word = rows.config.tokenizer in ("bag", "words") and not rows.config.verbatim
    if is_by_word and any(matches(sheet.text(name), _UNSPACED).mean() > 0.1 for name in names):
        raise UsageError(
            f"{sheet.title} is in a script without spaces, so a whole phrase would count as one "
            "word. Read it by characters or, if there are spaces between its words already, set "
            "data.verbatim=true.",
            {"model": "lstm", "data.tokenizer": "chars"},
        )
    numbers = np.arange(len(sheet))[:, None]
    return parsed | {"x": numbers, "texts": join_texts(sheet, names), "text_columns": names}


def read_conversations(
    sheet: Sheet, names: list[str], config: Data, has_response: bool
) -> list[str]:
    cells = [sheet.text(name).to_pylist() for name in names]
    return chat.conversations(cells, config, partial(sheet.where, names[0]), has_response)


def _parse_conversations(rows: LabelledSheet) -> dict[str, Any]:
    config = rows.config
    inputs = rows.sheet.find_all(config.messages, "data.messages")
    inputs += rows.sheet.find_all(config.prompt, "data.prompt")
    response = rows.sheet.find_all(config.response, "data.response")
    ask_about_columns(rows, inputs + response, are_features=False)
    parsed = rows.encode_labels()
    texts = read_conversations(rows.sheet, inputs + response, config, has_response=True)
    return parsed | {"x": np.arange(len(texts))[:, None], "texts": texts, "text_columns": inputs}


def _parse_word_counts(rows: LabelledSheet) -> dict[str, Any]:
    parsed = _parse_texts(rows)
    texts = parsed.pop("texts")
    # Overlapping texts cannot be noticed later, from their counts of words.
    training = to_source(parsed | {"warnings": []}, rows.config).splits["train"]
    parsed["overlap"] = find_overlap(training, texts)
    pattern = words.find_word_pattern(texts)
    all_words, counts = words.count_words(texts, pattern)
    if empty := np.count_nonzero(np.diff(counts.indptr) == 0):
        rows.findings.warn(f"{rows.sheet.title}: {empty:,} rows have no words; they are kept.")
    return parsed | {"x": counts, "words": all_words, "token_pattern": pattern}
