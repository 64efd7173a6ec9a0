"""The attachments that describe a tokenizer and a sentence-transformers pipeline. docs/tasks.md specifies them."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from anyshape.archive.fields import malformed, parse_json, record, too_new, typed

T = TypeVar("T")

TOKENIZER, TOKENIZER_SETTINGS = "tokenizer", "tokenizer_settings"
EMBEDDING, RERANKING, GENERATION = "embedding", "reranking", "generation"
TOKEN_INPUTS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
PROMPT_LENGTH = "prompt_length"
_SIDES = "left", "right"


class TokenizerSettings(NamedTuple):
    """What transformers keeps beside `tokenizer.json`."""

    input_names: Sequence[str]
    pad_id: int
    pad_type_id: int
    padding_side: str
    truncation_side: str
    max_length: int | None
    split_special_tokens: bool
    clean_up_spaces: bool
    special_tokens: Mapping[str, str]
    special_ids: Sequence[int]
    skipped_ids: Sequence[int]  # Decoding leaves these out, although they are not special tokens.
    chat_templates: Mapping[str, str]

    @staticmethod
    def read(attachments: Mapping[str, str]) -> TokenizerSettings:
        if TOKENIZER not in attachments or TOKENIZER_SETTINGS not in attachments:
            raise malformed("it lacks its tokenizer, or the tokenizer's settings")
        read = _Fields(
            parse_json(attachments[TOKENIZER_SETTINGS]), f"`{TOKENIZER_SETTINGS}`", TokenizerSettings._fields
        )
        settings = TokenizerSettings(
            input_names=read("input_names", _list_of(_one_of(tuple(TOKEN_INPUTS)))),
            pad_id=read("pad_id", _token),
            pad_type_id=read("pad_type_id", _token),
            padding_side=read("padding_side", _one_of(_SIDES)),
            truncation_side=read("truncation_side", _one_of(_SIDES)),
            max_length=read("max_length", _optional(_count)),
            split_special_tokens=read("split_special_tokens", _flag),
            clean_up_spaces=read("clean_up_spaces", _flag),
            special_tokens=read("special_tokens", _texts_by_name),
            special_ids=read("special_ids", _list_of(_token)),
            skipped_ids=read("skipped_ids", _list_of(_token)),
            chat_templates=read("chat_templates", _texts_by_name),
        )
        if "input_ids" not in settings.input_names:
            raise malformed("its tokenizer gives no input_ids")
        return settings


class ChatSettings(NamedTuple):
    """How a pipeline puts a text through the chat template."""

    format: str  # A message's content is a string if this is `flat`, and a list of parts if `structured`.
    variables: Mapping[str, Any]
    max_length: int | None

    @staticmethod
    def read(data: object, what: str) -> ChatSettings:
        read = _Fields(data, what, ChatSettings._fields)
        form, variables = read("format", _one_of(("flat", "structured"))), read("variables", _object)
        return ChatSettings(form, variables, read("max_length", _optional(_count)))


class PipelineSettings(NamedTuple):
    """The part of a pipeline that comes before the tokenizer or after the program. The rest is traced."""

    prompts: Mapping[str, str]
    default_prompt_name: str | None
    include_prompt: bool
    truncate_dim: int | None
    labels: Sequence[str]
    chat: ChatSettings | None

    @staticmethod
    def read(attachments: Mapping[str, str], task: str) -> PipelineSettings:
        read = _Fields(parse_json(attachments[task]), f"`{task}`", PipelineSettings._fields)
        prompts = read("prompts", _texts_by_name)
        if (default := read("default_prompt_name", _optional(_text))) is not None and default not in prompts:
            raise malformed(f"its default prompt {reprlib.repr(default)} is not among its prompts")
        include_prompt, truncate_dim = read("include_prompt", _flag), read("truncate_dim", _optional(_count))
        labels, chat = read("labels", _list_of(_text)), read("chat", _optional(ChatSettings.read))
        return PipelineSettings(prompts, default, include_prompt, truncate_dim, labels, chat)


def as_attachment(settings: TokenizerSettings | PipelineSettings) -> str:
    fields = {name: x._asdict() if isinstance(x, ChatSettings) else x for name, x in settings._asdict().items()}
    return json.dumps(fields, separators=(",", ":"))


class _Fields:
    def __init__(self, data: object, what: str, fields: Sequence[str]) -> None:
        self._what, self._fields = what, record(data, what, fields)

    def __call__(self, field: str, read: Callable[[object, str], T]) -> T:
        return read(self._fields[field], f"`{field}` of {self._what}")


def _text(data: object, what: str) -> str:
    return typed(data, str, what)


def _object(data: object, what: str) -> dict[str, Any]:
    return typed(data, dict, what)


def _flag(data: object, what: str) -> bool:
    return typed(data, bool, what)


def _token(data: object, what: str, least: int = 0) -> int:
    if not least <= (number := typed(data, int, what)) < 2**32:
        raise malformed(f"{what} must be at least {least} and fit 32 bits, but is {number}")
    return number


def _count(data: object, what: str) -> int:
    return _token(data, what, 1)


def _texts_by_name(data: object, what: str) -> dict[str, str]:
    return {name: _text(text, f"an item of {what}") for name, text in typed(data, dict, what).items()}


def _optional(read: Callable[[object, str], T]) -> Callable[[object, str], T | None]:
    return lambda data, what: None if data is None else read(data, what)


def _list_of(read: Callable[[object, str], T]) -> Callable[[object, str], list[T]]:
    return lambda data, what: [read(item, f"an item of {what}") for item in typed(data, list, what)]


def _one_of(choices: Sequence[str]) -> Callable[[object, str], str]:
    def read(data: Any, what: str) -> str:
        if _text(data, what) not in choices:
            raise too_new(f"{what} is {reprlib.repr(data)}")
        return data

    return read
