"""Expressions for one element of a tensor. They are interned, so equal expressions are computed once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from anyshape.shapes import Expr, Size, Symbol, extent_of, symbols_of
from anyshape.shapes.expr import atoms_of
from anyshape.tensor import DType


@dataclass(frozen=True)
class Buffer:
    """Flat memory. A local buffer belongs to one thread, and holds one row at a time."""

    number: int
    dtype: DType
    is_local: bool = False

    def __str__(self) -> str:
        return f"{'row' if self.is_local else 'buffer'}{self.number}"


class Scalar:
    __slots__ = ("__weakref__", "dtype", "operands", "symbols")

    def __init__(self, dtype: DType, operands: tuple[Scalar, ...] = (), sizes: tuple[Size, ...] = ()) -> None:
        self.dtype = dtype
        self.operands = operands
        self.symbols: frozenset[Symbol] = symbols_of(*sizes).union(*(operand.symbols for operand in operands))


class Constant(Scalar):
    __slots__ = ("value",)

    def __init__(self, dtype: DType, text: str) -> None:
        """The value comes as text, since NaN is not equal to itself and 0.0 is equal to -0.0."""
        super().__init__(dtype)
        self.value: Any = float(text) if dtype.is_floating_point else int(text)

    def __repr__(self) -> str:
        return str(self.value)


class IndexValue(Scalar):
    """A size or an index, as an int64 element."""

    __slots__ = ("size",)

    def __init__(self, size: Size) -> None:
        super().__init__(DType.int64, sizes=(size,))
        self.size = size

    def __repr__(self) -> str:
        return f"({self.size})"


class Load(Scalar):
    __slots__ = ("buffer", "offset")

    def __init__(self, buffer: Buffer, offset: Size) -> None:
        super().__init__(buffer.dtype, sizes=(offset,))
        self.buffer, self.offset = buffer, offset

    def __repr__(self) -> str:
        return f"{self.buffer}[{self.offset}]"


class Apply(Scalar):
    """A function of elements. Only `cast` and `select` ever see float16 or bfloat16."""

    __slots__ = ("function",)

    def __init__(self, function: str, dtype: DType, *operands: Scalar) -> None:
        super().__init__(dtype, operands)
        self.function = function

    def __repr__(self) -> str:
        return f"{self.dtype if self.function == 'cast' else self.function}({', '.join(map(repr, self.operands))})"


class Branch(Scalar):
    """Unlike `select`, evaluates only the side that is taken, so the other may point out of bounds."""

    __slots__ = ()

    def __init__(self, condition: Scalar, if_true: Scalar, if_false: Scalar) -> None:
        super().__init__(if_true.dtype, (condition, if_true, if_false))

    def __repr__(self) -> str:
        return "({1} if {0} else {2})".format(*self.operands)


class Reduce(Scalar):
    """Combines `body` over every value of `indices` with `add`, `mul`, `maximum` or `minimum`."""

    __slots__ = ("function", "indices")

    def __init__(self, function: str, indices: tuple[Symbol, ...], body: Scalar) -> None:
        super().__init__(body.dtype, (body,), tuple(map(extent_of, indices)))
        self.function, self.indices = function, indices
        self.symbols = self.symbols.difference(indices)

    def __repr__(self) -> str:
        loops = " ".join(f"for {index} in range({index.extent})" for index in self.indices)
        return f"reduce({self.function}, {self.operands[0]} {loops})"


class Accumulated(Scalar):
    """The element that the kernel has just found, such as the sum of a matmul, at `position`."""

    __slots__ = ()

    def __init__(self, dtype: DType, *position: Size) -> None:
        super().__init__(dtype, sizes=position)

    def __repr__(self) -> str:
        return "accumulated"


class Indirect(Symbol):
    """An index that is read from a tensor, and clamped into `[0, extent)`."""

    __slots__ = ("value",)
    _serial = itertools.count()

    def __init__(self, value: Scalar, extent: Size) -> None:
        super().__init__(f"indirect{next(self._serial)}", 0, math.inf, extent)
        self.value = value
        self.symbols = value.symbols | symbols_of(extent)


def size_of(scalar: Scalar) -> Size | None:
    """Returns the offset of a load or the value of an index, and None for any other scalar."""
    return scalar.offset if isinstance(scalar, Load) else scalar.size if isinstance(scalar, IndexValue) else None


def indirect_values(size: Size | None) -> tuple[Scalar, ...]:
    return _indirect_values(size) if isinstance(size, Expr) else ()


@lru_cache(maxsize=1 << 12)
def _indirect_values(size: Expr) -> tuple[Scalar, ...]:
    return tuple(atom.value for atom in atoms_of(size) if isinstance(atom, Indirect))


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Yields every distinct expression under the roots, those inside indices too."""
    seen = set(roots)
    pending = list(dict.fromkeys(roots))
    while pending:
        scalar = pending.pop()
        yield scalar
        for child in (*scalar.operands, *indirect_values(size_of(scalar))):
            if child not in seen:
                seen.add(child)
                pending.append(child)
