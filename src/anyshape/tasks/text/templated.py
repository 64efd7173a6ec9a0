"""The inputs of a pipeline that puts each text through a chat template, as rerankers made from language models do."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from anyshape.tasks.text.settings import ChatSettings
from anyshape.tasks.text.tokenizer import Text, Tokenizer
from anyshape.tensor import Array

_FILLERS = "0", "1 2 3 4"  # The tokens that end the conversations for both of these are the template's own.


def templated_inputs(
    tokenizer: Tokenizer, chat: ChatSettings, texts: Sequence[Text], prompt: str, task: str | None
) -> dict[str, Array]:
    """A text that is cut short keeps the end of the template, since the model's answer is read there."""
    variables = {"add_generation_prompt": False, **({"task": task} if task else {}), **chat.variables}

    def rows_of(batch: Sequence[Text]) -> list[list[int]]:
        inputs = tokenizer.encode_chats([_messages(chat, text, prompt) for text in batch], variables)
        return [
            ids[mask != 0].tolist() for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        ]

    rows, limit = rows_of(texts), chat.max_length
    for at, (row, text) in enumerate(zip(rows, texts, strict=True)):
        if limit and len(row) >= limit:
            end = _common_end(*rows_of([x if isinstance(text, str) else (x, x) for x in _FILLERS]))[-limit:]
            kept = row[:limit] if tokenizer.settings.truncation_side == "right" else row[-limit:]
            rows[at] = kept[: limit - len(end)] + end
    return _padded(tokenizer, rows)


def _messages(chat: ChatSettings, text: Text, prompt: str) -> list[dict[str, Any]]:
    turns = {"system": prompt} if prompt else {}
    turns |= {"user": text} if isinstance(text, str) else {"query": text[0], "document": text[1]}
    return [
        {"role": role, "content": words if chat.format == "flat" else [{"type": "text", "text": words}]}
        for role, words in turns.items()
    ]


def _common_end(first: list[int], second: list[int]) -> list[int]:
    count = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first[::-1], second[::-1], strict=False))))
    return first[-count:] if 0 < count < min(len(first), len(second)) else []


def _padded(tokenizer: Tokenizer, rows: Sequence[list[int]]) -> dict[str, Array]:
    settings, lengths = tokenizer.settings, np.array(list(map(len, rows)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask if settings.padding_side == "right" else mask[:, ::-1]
    ids = np.full(mask.shape, settings.pad_id, np.int64)
    ids[mask] = [token for row in rows for token in row]
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ~mask * settings.pad_type_id}
    return {name: np.ascontiguousarray(inputs[name], np.int64) for name in settings.input_names}
