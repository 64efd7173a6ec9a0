"""Kernels: loops around scalar expressions, with nothing in them about any device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import TypeAlias

from anyshape.kernel.scalar import Buffer, Load, Scalar, indirect_values, walk
from anyshape.shapes import Expr, Size, Symbol


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Size
    value: Scalar
    accumulates: bool = False

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}] {'+=' if self.accumulates else '='} {self.value}"


@dataclass(frozen=True)
class Nest:
    loops: tuple[Symbol, ...]
    store: Store


@dataclass(frozen=True)
class RowKernel:
    """Rows are independent. Each runs the nests in order, passing values on through local buffers."""

    row: Symbol
    nests: tuple[Nest, ...]
    local_sizes: tuple[tuple[Buffer, Size], ...] = ()


@dataclass(frozen=True)
class CheckKernel:
    """Ends the program with an error when `failed` is true. `witness` is an int64 for the message."""

    failed: Scalar
    witness: Scalar


@dataclass(frozen=True)
class PythonKernel:
    """Hands the addresses of whole buffers, operands and then results, to an opaque operator."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Matrix:
    """Rows of adjacent elements, `stride` apart."""

    buffer: Buffer
    offset: Size
    stride: Size


@dataclass(frozen=True)
class MatmulKernel:
    """Stores a function of `sum(left[row, inner] * right[inner, column])`.

    `right` is an expression in `batch`, `inner` and `column`, or a buffer that is already packed into panels.
    """

    batch: Symbol
    row: Symbol
    column: Symbol
    inner: Symbol
    left: Matrix
    right: Scalar | Buffer
    store: Store


@dataclass(frozen=True)
class AttentionKernel:
    """Stores a function of `softmax(queries @ keys.T * scale + bias) @ values`, at `head`, `query` and `column`."""

    head: Symbol
    query: Symbol
    key: Symbol
    feature: Symbol
    column: Symbol
    queries: Scalar
    keys: Scalar
    values: Scalar
    bias: Scalar | None
    scale: Scalar
    is_causal: bool
    store: Store


Kernel: TypeAlias = RowKernel | CheckKernel | PythonKernel | MatmulKernel | AttentionKernel


def parts_of(item: object) -> Iterator[object]:
    """The buffers, scalars, sizes and flags that a kernel or a piece of one is made of."""
    if isinstance(item, tuple):
        for element in item:
            yield from parts_of(element)
    elif is_dataclass(item) and not isinstance(item, Buffer):
        for field in fields(item):
            yield from parts_of(getattr(item, field.name))
    else:
        yield item


def scalars_of(item: object) -> Iterator[Scalar]:
    parts = list(parts_of(item))
    in_offsets = (value for part in parts if isinstance(part, Expr) for value in indirect_values(part))
    return walk(*(part for part in parts if isinstance(part, Scalar)), *in_offsets)


def loads_of(item: object) -> list[Load]:
    return [scalar for scalar in scalars_of(item) if isinstance(scalar, Load)]


def buffers_of(item: object) -> list[Buffer]:
    """In an order that depends only on the kernel's structure."""
    named = [part for part in parts_of(item) if isinstance(part, Buffer)]
    return list(dict.fromkeys(named + [load.buffer for load in loads_of(item)]))
