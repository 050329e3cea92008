"""Instruction data: conversations, and their tokens under the model's chat template."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedrun.config.schema import Data
from fedrun.contracts.tokens import NO_TARGET
from fedrun.data.examples import Examples
from fedrun.data.prepare.token_ids import TokenIds
from fedrun.errors import UsageError
from fedrun.support import console

Messages = list[dict[str, str]]
_ROLES = ("system", "developer", "user", "assistant", "tool")


def columns_of(config: Data) -> list[str]:
    """Return the columns of instruction data, with any response last, or none for other data."""
    if "prompt" not in config.declaration.settings:
        return []
    prompt = [config.prompt] if isinstance(config.prompt, str) else config.prompt or []
    if not (prompt or config.response or config.messages):
        return []
    if bool(prompt) != bool(config.response) or bool(prompt) == bool(config.messages):
        raise UsageError("Give both data.prompt and data.response, or else data.messages alone.")
    if config.task != "next_token":
        raise UsageError(
            f"Instruction data is for the next token, not for data.task={config.task}."
        )
    return [config.messages] if config.messages else [*prompt, config.response]


def conversations(
    columns: list[list[Any]], config: Data, where: Callable[[int], str], has_response: bool = True
) -> list[str]:
    """Return each row's messages as JSON, given the cells of `columns_of(config)`."""
    texts = []
    for row, cells in enumerate(zip(*columns, strict=True)):
        if config.messages:
            messages = _parse_messages(cells[0], where(row))
        else:
            parts = ["" if cell is None else str(cell) for cell in cells]
            answer = [{"role": "assistant", "content": parts.pop()}] if has_response else []
            messages = [{"role": "user", "content": "\n\n".join(filter(None, parts))}, *answer]
        texts.append(json.dumps(messages))
    return texts


def _parse_messages(cell: Any, where: str) -> Messages:
    try:
        listed = json.loads(cell) if isinstance(cell, str) else cell
        messages = [{"role": message["role"], "content": message["content"]} for message in listed]
    except (ValueError, KeyError, TypeError):
        messages = []
    if not messages or not all(isinstance(x, str) for m in messages for x in m.values()):
        raise UsageError(
            f"{where} holds {str(cell)[:60]!r}. data.messages needs JSON such as "
            '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'
        )
    for message in messages:
        message["role"] = message["role"].strip().lower()
        if message["role"] not in _ROLES:  # A response under another name would not be learnt.
            raise UsageError(f"{where} has the role '{message['role']}'. Use {', '.join(_ROLES)}.")
    return messages


@dataclass
class ChatTokens(TokenIds):
    """Turns conversations into token ids. Only the assistant's tokens are targets."""

    def transform(self, rows: Examples) -> Examples:
        all_messages = list(map(json.loads, rows.x.tolist()))
        if rows.y is None:
            prompts = list(map(self._prompt_ids, all_messages))
            longest = max(map(len, prompts))
            return replace(
                rows, x=replace(self, length=longest)._pad(prompts, self.tokenizer.padding)
            )
        encoded = list(map(self._ids_and_targets, all_messages))
        x = self._pad([ids[:-1][: self.length] for ids, _ in encoded], self.tokenizer.padding)
        y = self._pad([targets[1:][: self.length] for _, targets in encoded], NO_TARGET)
        kept = np.flatnonzero((y != NO_TARGET).any(1))
        limit = f"data.max_length={self.length}"
        if not len(kept):
            raise UsageError(f"No row of a split has a response that begins within {limit} tokens.")
        cut = sum(len(encoded[row][0]) > self.length + 1 for row in kept)
        if cut or len(kept) < len(rows):
            console.warn(
                f"Of {len(rows):,} conversations, {cut:,} are cut at {limit}, and "
                f"{len(rows) - len(kept):,} are left out, since no response begins within it."
            )
        return replace(rows, x=x, y=y).take(kept)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"is_chat": True}

    def _ids_and_targets(self, messages: Messages) -> tuple[list[int], list[int]]:
        """Return a conversation's token ids and their targets. Only the responses have targets.

        Each prompt is tokenized without its response, so it gets the same ids as in `predict`.
        """
        tokenizer: Any = self.tokenizer
        ids: list[int] = []
        targets: list[int] = []
        done = ""
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or not message["content"] or not turn:
                continue
            asked = tokenizer.format_chat(messages[:turn], add_generation_prompt=True)
            answered = tokenizer.format_chat(messages[: turn + 1], add_generation_prompt=False)
            if not (asked.startswith(done) and answered.startswith(asked)):
                raise UsageError(
                    f"The chat template of {tokenizer.source} rewrites earlier messages as a "
                    "conversation grows, so the responses cannot be found. Choose another model."
                )
            prompt, response = tokenizer.encode_bare([asked[len(done) :], answered[len(asked) :]])
            ids += prompt + response
            targets += [NO_TARGET] * len(prompt) + response
            done = answered
        return ids, targets

    def _prompt_ids(self, messages: Messages) -> list[int]:
        """Encode a conversation to be answered, without a last response that it may have."""
        tokenizer: Any = self.tokenizer
        asked = messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages
        [ids] = tokenizer.encode_bare([tokenizer.format_chat(asked, add_generation_prompt=True)])
        return ids[1 - tokenizer.longest :] if tokenizer.longest else ids
