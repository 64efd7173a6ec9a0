"""The attachment that says how to generate with the functions of a file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from anyshape.archive import limits
from anyshape.archive.fields import items, malformed, parse_json, record, shown, typed

ATTACHMENT = "generation"
PROMPT, EXTEND, STEP, ENCODE = "prompt", "extend", "step", "encode"
PADDED = ".padded"  # A function whose name ends so takes a mask.

_LARGEST_VOCABULARY = 1 << 26

T = TypeVar("T")


class Speech(NamedTuple):
    """The tokens with which a speech model is told the language and the task."""

    languages: Mapping[str, int]  # The keys are names and codes, in lower case.
    tasks: Mapping[str, int]
    no_timestamps: int | None
    forced: Sequence[int | None]  # They follow the start token if no language or task is given. None is detected.


class Description(NamedTuple):
    main_input: str
    vocabulary: int  # A step chooses among this many tokens.
    defaults: Mapping[str, Any]
    is_encoder_decoder: bool = False
    context: int | None = None  # The decoder takes at most this many positions.
    source_context: int | None = None
    source_shape: Sequence[int] = ()  # This is the traced shape of a row of an encoder's input that is not tokens.
    by_token: bool = False  # If so, `prompt` takes only one token.
    growing: Mapping[str, int] = {}  # Cropping these tensors along these axes takes a state back to a prefix.
    counters: Sequence[str] = ()  # These numbers in a state are its length.
    speech: Speech | None = None

    def to_json(self) -> str:
        fields = self._asdict() | {"speech": self.speech and self.speech._asdict()}
        return json.dumps({name: x for name, x in fields.items() if x or name == "defaults"})


def read_description(text: str) -> Description:
    names = Description._fields
    fields = record(parse_json(text), "the description of generation", names[:3], names[3:])
    if not 0 < typed(fields["vocabulary"], int, "the vocabulary") <= _LARGEST_VOCABULARY:
        raise malformed(f"a vocabulary cannot have {fields['vocabulary']} tokens")
    growing = _table(fields, "growing")
    if not all(0 <= axis < limits.RANK.most for axis in growing.values()):
        raise malformed("a tensor grows along an axis that none has")
    return Description(
        shown(fields["main_input"], "the main input"),
        fields["vocabulary"],
        {shown(name, "an option"): x for name, x in typed(fields["defaults"], dict, "`defaults`").items()},
        bool(_optional(fields, "is_encoder_decoder", bool)),
        _optional(fields, "context", int),
        _optional(fields, "source_context", int),
        [typed(size, int, "a size") for size in items(fields, "source_shape")],
        bool(_optional(fields, "by_token", bool)),
        growing,
        [typed(path, str, "a path") for path in items(fields, "counters")],
        _speech(fields["speech"]) if "speech" in fields else None,
    )


def _speech(data: object) -> Speech:
    fields = record(data, "the tokens for speech", (), Speech._fields)
    forced = [None if token is None else typed(token, int, "a token") for token in items(fields, "forced")]
    return Speech(_table(fields, "languages"), _table(fields, "tasks"), _optional(fields, "no_timestamps", int), forced)


def _optional(fields: dict[str, Any], name: str, kind: type[T]) -> T | None:
    return None if fields.get(name) is None else typed(fields[name], kind, f"`{name}`")


def _table(fields: dict[str, Any], name: str) -> dict[str, int]:
    pairs = typed(fields.get(name, {}), dict, f"`{name}`").items()
    return {shown(key, "a name"): typed(number, int, f"an entry of `{name}`") for key, number in pairs}
