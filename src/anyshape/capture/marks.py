"""What a user may say about an axis of an argument. A mark overrides the shape policy."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from anyshape.call.library import frontend_of
from anyshape.errors import ArgumentError
from anyshape.graph import current_tracer
from anyshape.ops.rules import axis_of


class Kind(IntEnum):
    """The weakest mark comes first."""

    static = 0
    dynamic = 1
    unbacked = 2


class Mark(NamedTuple):
    kind: Kind
    low: int | None = None
    high: int | None = None
    hint: int | None = None

    @property
    def has_range(self) -> bool:
        return (self.low, self.high) != (None, None)


# This has the marks on each axis of each marked tensor that is alive, by the tensor's id.
marks_by_tensor: dict[int, dict[int, Mark]] = {}


def mark_dynamic(
    x: Any, dim: int | Sequence[int], min: int | None = None, max: int | None = None, hint_override: int | None = None
) -> None:
    """The axis is a symbol from the first call. Code that fixes it, or narrows the range given here, is an error."""
    mark = Mark(Kind.dynamic, _size("min", min), _size("max", max), _size("hint_override", hint_override))
    if min is not None and max is not None and min > max:
        raise ArgumentError(f"min is {min}, which is more than max, {max}")
    _add(x, dim, mark)


def mark_static(x: Any, dim: int | Sequence[int]) -> None:
    """The axis is a constant, and another size needs another program."""
    _add(x, dim, Mark(Kind.static))


def mark_unbacked(x: Any, dim: int | Sequence[int], hint_override: int | None = None) -> None:
    """The code cannot see the axis's size, so no branch on it can cost a second program."""
    _add(x, dim, Mark(Kind.unbacked, hint=_size("hint_override", hint_override)))


def _size(name: str, value: Any) -> int | None:
    if value is not None and not (isinstance(value, numbers.Integral) and 0 <= int(value) < 2**62):
        raise ArgumentError(f"{name} must be a whole number from 0 to 2**62, not {value!r}")
    return None if value is None else int(value)


def _add(x: Any, dim: Any, mark: Mark) -> None:
    if current_tracer() is not None:
        raise ArgumentError("a mark must be made before the call, and not inside compiled code")
    if frontend_of(type(x)) is None:
        raise ArgumentError(f"only a tensor or an array can be marked, not {type(x).__name__}")
    dims = dim if isinstance(dim, Sequence) else [dim]
    if not x.ndim or not all(isinstance(one, numbers.Integral) for one in dims):
        raise ArgumentError(f"a tensor of shape {list(x.shape)} has no dimension {dim!r}")
    axes = [axis_of(int(one), x.ndim) for one in dims]
    if id(x) not in marks_by_tensor:
        weakref.finalize(x, marks_by_tensor.pop, id(x), None)
    old = marks_by_tensor.get(id(x), {})
    marks_by_tensor[id(x)] = old | {axis: mark for axis in axes if mark.kind >= old.get(axis, mark).kind}
