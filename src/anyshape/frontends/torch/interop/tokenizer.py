"""Reads a tokenizer of transformers into the attachments of a file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import transformers

from anyshape.errors import ArgumentError, Error, UnsupportedError
from anyshape.frontends.torch.interop.pretrained import file_of, load_pretrained
from anyshape.tasks.text.settings import (
    TOKEN_INPUTS,
    TOKENIZER,
    TOKENIZER_SETTINGS,
    TokenizerSettings,
    as_attachment,
)
from anyshape.tasks.text.tokenizer import Tokenizer

_USUAL_FILES = "tokenizer_config.json", "tokenizer.json"
_NO_LIMIT = 2**32  # transformers writes 1e30 for a tokenizer that has none.


def load_tokenizer(name: str, subfolder: str = "") -> Any:
    """Returns None for a model without one. transformers would make up one that knows only the special tokens."""
    try:
        tokenizer = load_pretrained(transformers.AutoTokenizer, name, subfolder=subfolder)
    except ArgumentError as error:
        if any(file_of(name, file, subfolder) for file in _USUAL_FILES):
            raise UnsupportedError(error.cause.partition(f"{name!r}: ")[2]) from None
        return None
    files = *_USUAL_FILES, *tokenizer.vocab_files_names.values()
    return tokenizer if any(file_of(name, file, subfolder) for file in files) else None


def tokenizer_attachments(tokenizer: Any, texts: Sequence[str], **changed: Any) -> dict[str, str]:
    """`changed` replaces settings. Raises unless the attachments treat the texts as the tokenizer does."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedError(f"{type(tokenizer).__name__} is written in Python, and has no tokenizer.json")
    if unknown := [name for name in tokenizer("a") if name not in TOKEN_INPUTS]:
        raise UnsupportedError(f"it gives {unknown[0]}, which only its Python code can make")
    description = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    settings = _settings_of(tokenizer)._replace(**changed)
    attachments = {
        TOKENIZER: json.dumps(description, separators=(",", ":")),
        TOKENIZER_SETTINGS: as_attachment(settings),
    }
    try:
        ours = Tokenizer(attachments)
    except Error as error:
        raise UnsupportedError(error.cause) from None
    for text in texts:
        limit = {"truncation": settings.max_length is not None, "max_length": settings.max_length}
        expected = dict(tokenizer(text, **limit))
        if {name: x[0].tolist() for name, x in ours.encode([text]).items()} != expected:
            raise UnsupportedError(f"the Python code of {type(tokenizer).__name__} changes the tokens of {text[:40]!r}")
    return attachments


def chat_refusal(tokenizer: Any, attachments: dict[str, str], texts: Sequence[str]) -> str | None:
    """Says why the file's chat template does not give the tokenizer's own tokens, if it does not."""
    if getattr(tokenizer, "sanitize_control_tokens", False):
        return "it asks for sanitize_control_tokens, which anyshape lacks"
    roles = "user", "assistant", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    try:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    except Exception:
        return None  # This template is for other messages, and a file refuses these as it does.
    try:
        actual = Tokenizer(attachments).encode_chats([messages], {})["input_ids"][0].tolist()
    except Error as error:
        return error.cause
    return None if actual == expected else f"the Python code of {type(tokenizer).__name__} changes its tokens"


def length_limit(tokenizer: Any) -> int | None:
    return int(tokenizer.model_max_length) if tokenizer.model_max_length < _NO_LIMIT else None


def _settings_of(tokenizer: Any) -> TokenizerSettings:
    backend, templates = tokenizer.backend_tokenizer, tokenizer.chat_template or {}
    added = [number for number, token in backend.get_added_tokens_decoder().items() if not token.special]
    pads = (number for number in (tokenizer.pad_token_id, tokenizer.eos_token_id) if number is not None)
    # Whether spaces are removed depends on the kind of tokenizer and on the release, besides the setting.
    probe = tokenizer("a . b ? c ! d , e 's", add_special_tokens=False)["input_ids"]
    plain = tokenizer.decode(probe, clean_up_tokenization_spaces=False)
    return TokenizerSettings(
        input_names=list(tokenizer("a")),
        pad_id=next(pads, 0),
        pad_type_id=tokenizer.pad_token_type_id,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        max_length=length_limit(tokenizer),
        split_special_tokens=bool(tokenizer.split_special_tokens),
        clean_up_spaces=tokenizer.decode(probe) != plain,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        special_ids=sorted(number for number in tokenizer.all_special_ids if number is not None),
        skipped_ids=sorted(number for number in added if backend.decode([number]) and not tokenizer.decode([number])),
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
    )
