"""An operator call as a file stores it: by argument name, and without the arguments that equal their defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from anyshape.dispatch.binding import Binder, BindingError
from anyshape.dispatch.schema import Schema


def stored_call(schema: Schema, arguments: Sequence[Any]) -> dict[str, Any]:
    """Returns the arguments by name. Omitting defaults lets a reader that lacks those arguments load the call."""
    return without_defaults(schema, Binder(schema).convert(arguments))


def without_defaults(schema: Schema, converted: Sequence[Any]) -> dict[str, Any]:
    has_any = any(argument.has_default for argument in schema.arguments)
    triples = zip(schema.arguments, converted, Binder(schema).defaults if has_any else converted, strict=True)
    return {
        argument.name: value
        for argument, value, default in triples
        if not (argument.has_default and _identical(value, default))
    }


def why_not_loadable(stored: Mapping[str, Any], reader: Schema) -> str | None:
    """Returns None if each stored value fits the reader's schema and defaults fill the rest, else the reason."""
    binder = Binder(reader)
    try:
        binder.convert(binder.fill((), dict(stored)))
    except BindingError as error:
        return error.cause
    return None


def _identical(value: Any, default: Any) -> bool:
    """Compares more strictly than `==`, since 1 and 1.0 promote differently, and 0.0 is not -0.0."""
    if type(value) is not type(default):
        return False
    if isinstance(value, tuple):
        return len(value) == len(default) and all(map(_identical, value, default))
    return repr(value) == repr(default)
