"""A file's tokenizer and chat templates."""

from __future__ import annotations

import importlib
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anyshape.archive.fields import malformed, shown
from anyshape.errors import ArgumentError
from anyshape.system.forking import cached_property
from anyshape.system.heap import release_free_memory
from anyshape.tasks.text.extra import require_package
from anyshape.tasks.text.settings import TOKEN_INPUTS, TOKENIZER, TokenizerSettings
from anyshape.tensor import Array

if TYPE_CHECKING:
    from anyshape.tasks.text.chat import ChatTemplates

Text: TypeAlias = str | tuple[str, str]
Messages: TypeAlias = Sequence[Mapping[str, Any]]

# transformers removes these spaces, in this order, from what a tokenizer of words has decoded.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
LONGEST_SPACED = max(map(len, _SPACED))


class Tokenizer:
    """Its settings never change, so threads can share it."""

    def __init__(self, attachments: Mapping[str, str]) -> None:
        settings = self.settings = TokenizerSettings.read(attachments)
        require_package("tokenizers", "text")
        with _blaming_the_file("cannot be read"):
            self._encode, self._decode, added = _backend(attachments[TOKENIZER], settings)
        release_free_memory()  # Parsing leaves as much garbage as the tokenizer's own size.
        self.skipped = frozenset({*(number for number, token in added.items() if token.special), *settings.skipped_ids})

    def encode(self, texts: Sequence[Text], add_special_tokens: bool = True) -> dict[str, Array]:
        """Returns the model's inputs, truncated to its limit and padded to the longest."""
        with _blaming_the_file("failed"):
            encodings = self._encode(texts, add_special_tokens=add_special_tokens)
        shape = len(encodings), len(encodings[0]) if encodings else 0
        return {
            name: np.array([getattr(one, TOKEN_INPUTS[name]) for one in encodings], np.int64).reshape(shape)
            for name in self.settings.input_names
        }

    def encode_chats(self, chats: Iterable[Messages], variables: Mapping[str, Any]) -> dict[str, Array]:
        """Each conversation is followed by the start of the assistant's turn."""
        texts = [checked_text(self._chat.render(messages, variables), "the conversation") for messages in chats]
        return self.encode(texts, add_special_tokens=False)

    @cached_property
    def _chat(self) -> ChatTemplates:
        if not self.settings.chat_templates:
            raise ArgumentError("this file has no chat template, so it cannot take messages", fix="pass a string")
        require_package("jinja2", "a chat template")
        from anyshape.tasks.text.chat import ChatTemplates

        return ChatTemplates(self.settings.chat_templates, self.settings.special_tokens)

    def spelling(self, tokens: Sequence[int]) -> str:
        """Returns the text of every token, special or not, with no spaces removed."""
        with _blaming_the_file("failed"):
            return self._decode(tokens, skip_special_tokens=False)

    def cleaned(self, text: str) -> str:
        for spaced in _SPACED if self.settings.clean_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        skipped = self.skipped if skip_special_tokens else frozenset(self.settings.skipped_ids)
        return self.cleaned(self.spelling([token for token in tokens if token not in skipped]))


def _backend(description: str, settings: TokenizerSettings) -> tuple[Any, Any, Mapping[int, Any]]:
    """Returns the functions that encode a batch and decode a row, and the added tokens. The API changed in 1.0."""
    tokenizers: Any = importlib.import_module("tokenizers")
    own = tokenizers.Tokenizer.from_str(description)
    padding = {"direction": settings.padding_side, "pad_id": settings.pad_id, "pad_type_id": settings.pad_type_id}
    truncation = {"max_length": settings.max_length, "direction": settings.truncation_side}
    if tokenizers.__version__.startswith("0."):
        own.encode_special_tokens = settings.split_special_tokens
        own.enable_padding(**padding)
        own.no_truncation()
        if settings.max_length:
            own.enable_truncation(**truncation)
        return own.encode_batch_fast, own.decode, own.get_added_tokens_decoder()
    own.padding = tokenizers.Padding(**padding)
    own.truncation = tokenizers.Truncation(**truncation) if settings.max_length else None
    own = own.compile()
    return partial(own.encode_batch, encode_special_tokens=settings.split_special_tokens), own.decode, own.added_tokens


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"{what} must be a string, not {reprlib.repr(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"{what} is not valid Unicode: it has a lone surrogate at position {error.start}"
        raise ArgumentError(cause, fix='decode its bytes with errors="replace"') from None
    return str(text)


def checked_pair(pair: Any, what: str) -> tuple[str, str]:
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
        raise ArgumentError(f"{what} must be a pair of strings, not {reprlib.repr(pair)}")
    return checked_text(pair[0], f"{what}[0]"), checked_text(pair[1], f"{what}[1]")


def checked_texts(inputs: Any, what: str) -> list[Text]:
    """Takes any iterable of strings or of pairs."""
    if isinstance(inputs, bytes | Mapping) or not isinstance(inputs, Iterable):
        raise ArgumentError(f"{what} must be a string or a list of them, not {reprlib.repr(inputs)}")
    return [
        (checked_pair if isinstance(item, list | tuple | np.ndarray) else checked_text)(item, f"{what}[{at}]")
        for at, item in enumerate(inputs)
    ]


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


@contextmanager
def _blaming_the_file(failure: str) -> Iterator[None]:
    """The library raises a plain `Exception`, or for a panic in Rust a `BaseException` whose class it hides."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, ImportError):
        raise
    except BaseException as error:
        raise malformed(f"its tokenizer {failure}: {shown(str(error)[:200], 'the error')}") from None
