"""Dataclasses that are quick to define. A frozen one compiles six methods, which every first call would wait for."""

from __future__ import annotations

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(kind: type[T]) -> type[T]:
    """Makes a dataclass that is compared and hashed by its fields. Only the type checker keeps it from changing."""
    made: Any = dataclass(kind, eq=False, repr=False, match_args=False)
    names = [field.name for field in fields(made)]
    key = attrgetter("__class__", *names)
    made.__eq__ = lambda self, other: type(self) is type(other) and key(self) == key(other)
    made.__hash__ = lambda self: hash(key(self))
    made.__repr__ = lambda self: f"{kind.__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
    return made
