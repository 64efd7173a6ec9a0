"""State that Python keeps about functions and classes outside their `__dict__`."""

from __future__ import annotations

import abc
import operator
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.state.sources import Attribute, Source
from anyshape.introspect.rewriting import original_code
from anyshape.runtime.guard_table import GuardTable
from anyshape.system import cpython

_IS_IMMUTABLE_TYPE = 1 << 8  # This is a bit of `type.__flags__`.
_FUNCTION_FIELDS = cpython.FUNCTION_FIELDS | cpython.FUNCTION_NAMES | {"__closure__": cpython.FUNCTION_CLOSURE}
FUNCTION_ATTRIBUTES = (*cpython.FUNCTION_NAMES, "__defaults__", "__kwdefaults__", "__closure__")
# Python calls these without naming them, so it matters if a class gains one.
SPECIAL_METHODS = (
    *(f"__{name}__" for name in ("bool", "len", "iter", "getattr", "getattribute", "setattr", "hash", "str", "repr")),
    *(name for name, member in vars(operator).items() if name.startswith("__") and callable(member)),
)


def attribute_of(definition: FunctionType | type, name: str) -> Attribute:
    fields = cpython.CLASS_FIELDS if isinstance(definition, type) else _FUNCTION_FIELDS
    path = definition.__name__ if name in cpython.FUNCTION_FIELDS else f"{definition.__name__}.{name}"
    source = Attribute(definition, name, path, fields.get(name))
    if name == "__code__":
        source.contents = [original_code(source.contents[0])]
    return source


def may_be_new(definition: type | ModuleType) -> bool:
    """Tells whether a class or a module to which no state leads may have been made by the traced code."""
    if isinstance(definition, ModuleType):
        return sys.modules.get(getattr(definition, "__name__", "")) is not definition
    if definition.__flags__ & _IS_IMMUTABLE_TYPE:
        return False
    is_named = vars(sys.modules.get(definition.__module__, sys)).get(definition.__name__) is definition
    origin = origin_of(definition.__module__)
    return origin is Origin.USER or (origin in (Origin.STANDARD, Origin.MACHINERY) and not is_named)


def has_finalizer(kind: type) -> bool:
    method = getattr(kind, "__del__", None)
    return type(method) is FunctionType and origin_of(method.__module__) is Origin.USER


class Registrations(Source):
    """The classes that were found not to be subclasses of an ABC. A later `register` may make them so."""

    can_be_replayed = False

    def __init__(self) -> None:
        self._pairs: dict[tuple[type, type], None] = {}
        super().__init__(Registrations, "the subclasses of an abstract class")

    def note(self, kind: type, base: type) -> None:
        if (kind, base) not in self._pairs and not abc.ABCMeta.__subclasscheck__(base, kind):  # type: ignore[arg-type]
            self._pairs[kind, base] = None

    def read(self) -> list[Any]:
        return [any(abc.ABCMeta.__subclasscheck__(base, kind) for kind, base in self._pairs)]  # type: ignore[arg-type]

    def write(self, contents: Sequence[Any]) -> None:
        pass

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        """Every registration changes the token. If the answers are still the same, the new token takes its place."""
        if self._pairs:
            token = abc.get_cache_token()
            guards.equal(token if self.read() == contents else None, abc.get_cache_token)

    def describe_change(self) -> str:
        return "a class has been registered with an abstract class"
