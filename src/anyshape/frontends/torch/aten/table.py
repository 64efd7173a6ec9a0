"""The table of translations. A key is an operator with all its overloads, or `operator.overload`, which wins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshape.shapes import SymInt
from anyshape.tensor.lookup import named_operator

Translation = Callable[..., Any]

TRANSLATIONS: dict[str, Translation] = {}


class NotTranslated(Exception):
    """Raised by a translation that declines its arguments, before any write. PyTorch then runs the operator."""


def ours(name: str) -> Translation:
    return named_operator(f"anyshape::{name}")


def size_of(number: Any) -> Any:
    """Returns an int argument, which may be symbolic, as a size."""
    return number.size if isinstance(number, SymInt) else number


def translates(*keys: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(keys, translation))
        return translation

    return register


def same_as_ours(keys: str) -> None:
    """Translates each operator to ours of the same name, which must take the same arguments in the same order."""
    TRANSLATIONS.update({key: ours(key.partition(".")[0]) for key in keys.split()})
