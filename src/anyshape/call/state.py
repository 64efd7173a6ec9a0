"""The state of a loaded function's stateful argument, such as a KV cache, without the class that it was traced with.

Tensors that grow alike are rows of one block, which has spare capacity along their axis of growth.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anyshape.backends.host.abi import CACHE_LINE
from anyshape.errors import ArgumentError, DTypeError, ShapeError
from anyshape.shapes.floats import LARGEST_NUMBER, bits_of, float_of
from anyshape.tensor import Array
from anyshape.tensor.dtype import convert_array, from_numpy_dtype

_LEAST_SPARE, _MOST_FREE_SPARE = 64, 512  # These count positions.
_FREE_BYTES = 4 << 20  # A block may have this much spare capacity, however short its rows are.


class Dense:
    """A tensor with memory of its own. Its `words` are its shape and its address."""

    __slots__ = ("array", "words")

    def __init__(self, array: Array) -> None:
        self.array, self.words = array, (*array.shape, array.ctypes.data)


class Window:
    """The part of a block's rows that is filled."""

    __slots__ = ("axis", "offset", "shape")

    def __init__(self, axis: int, shape: Sequence[int]) -> None:
        self.axis, self.offset, self.shape = axis, 0, list(shape)


class Row:
    __slots__ = ("_buffer", "_window")

    def __init__(self, buffer: Array, window: Window) -> None:
        self._buffer, self._window = buffer, window

    @property
    def array(self) -> Array:
        axis, offset = self._window.axis, self._window.offset
        return self._buffer[(slice(None),) * axis + (slice(offset, offset + self._window.shape[axis]),)]


Item: TypeAlias = Dense | Row | int  # A float is its bits.
Kind: TypeAlias = str | tuple[str, int]  # It is "int", "float", or the name of a dtype and a rank.


class Block:
    """The capacity grows in proportion to the length, so the copying that it takes is constant for each position."""

    def __init__(self, contents: Sequence[Array], axis: int, needed: int) -> None:
        dtype, shape = contents[0].dtype, list(contents[0].shape)
        self.window = Window(axis, shape)
        position_bytes = len(contents) * math.prod(shape[:axis] + shape[axis + 1 :]) * dtype.itemsize
        free = min(_FREE_BYTES // max(position_bytes, 1), _MOST_FREE_SPARE)
        self.capacity = shape[axis] = needed + max(needed // 4, free, _LEAST_SPARE)
        size = math.prod(shape) * dtype.itemsize
        pitch = size + -size % CACHE_LINE
        memory = np.empty(len(contents) * pitch + 2 * CACHE_LINE, np.uint8)
        starts = [-memory.ctypes.data % CACHE_LINE + number * pitch for number in range(len(contents))]
        self.rows = tuple(Row(memory[at : at + size].view(dtype).reshape(shape), self.window) for at in starts)
        self.addresses = [memory.ctypes.data + at for at in starts]
        self._stride = math.prod(shape[axis + 1 :]) * dtype.itemsize
        for row, elements in zip(self.rows, contents, strict=True):
            row.array[...] = elements

    def move(self, start: int, length: int) -> None:
        """Gives the rows a new length, and drops `start` positions from their front."""
        if start:
            self.window.offset += start
            self.addresses = [address + start * self._stride for address in self.addresses]
        self.window.shape[self.window.axis] = length


class Form(NamedTuple):
    """What a trace assumes of a state. The number stands for the classes and constants of the traced object."""

    number: int
    paths: tuple[str, ...]
    kinds: tuple[Kind, ...]

    @property
    def key(self) -> str:
        """Equal forms have the very same key, so a call compares them at once."""
        return sys.intern(repr(tuple(self)))


class Held(NamedTuple):
    form: Form
    key: str
    items: Sequence[Item]
    blocks: Mapping[tuple[Item, ...], Block]  # The keys are the blocks' rows.


def kind_of(x: Array) -> Kind:
    return from_numpy_dtype(x.dtype).name, x.ndim


class State(Mapping[str, Any]):
    """Stands for a stateful argument of a loaded function, whose `new_state` makes one. Each call updates it.

    It maps the path of each tensor and number in the original object, such as `layers[0].keys`, to a copy of its value.
    """

    def __init__(self, form: int, values: Mapping[str, Array | int | float]) -> None:
        kinds = tuple(kind_of(x) if isinstance(x, np.ndarray) else type(x).__name__ for x in values.values())
        own = Form(form, tuple(values), kinds)
        self._box = [Held(own, own.key, list(map(_item_of, values.values())), {})]  # A call takes this out meanwhile.

    def take(self) -> Held:
        try:
            return self._box.pop()
        except IndexError:
            raise _in_use() from None

    def put(self, held: Held) -> None:
        self._box.append(held)

    def peek(self) -> Held:
        try:
            return self._box[0]
        except IndexError:
            raise _in_use() from None

    def __len__(self) -> int:
        return len(self.peek().items)

    def __iter__(self) -> Iterator[str]:
        return iter(self.peek().form.paths)

    def __contains__(self, path: object) -> bool:
        return path in self.peek().form.paths

    def __getitem__(self, path: str) -> Any:
        held = self.peek()
        item = held.items[at := _position_of(held, path)]
        if isinstance(item, int):
            return float_of(item) if held.form.kinds[at] == "float" else item
        return item.array.copy()

    def __setitem__(self, path: str, value: Any) -> None:
        """Replaces a number, or a tensor with one of the same dtype and rank."""
        held = self.take()
        try:
            items, at = list(held.items), _position_of(held, path)
            old = items[at]
            new = _number(path, value, held.form.kinds[at]) if isinstance(old, int) else _like(path, value, old.array)
            items = [_item_of(new) if number == at else item for number, item in enumerate(items)]
            held = held._replace(items=items)
        finally:
            self.put(held)

    def crop(self, axes: Mapping[str, int], before: int, length: int) -> bool:
        """Shortens these tensors along their axes, without a copy. It does nothing unless all are `before` long."""
        held = self.take()
        try:
            items = list(held.items)
            found = {at: (items[at], axes[path]) for at, path in enumerate(held.form.paths) if path in axes}
            arrays = {at: (item.array, axis) for at, (item, axis) in found.items() if not isinstance(item, int)}
            if len(arrays) < len(axes) or any(x.shape[axis : axis + 1] != (before,) for x, axis in arrays.values()):
                return False
            for rows, block in held.blocks.items():
                own = [at for at, (item, axis) in found.items() if item in rows and axis == block.window.axis]
                if len(own) == len(rows):
                    block.move(0, min(length, before))
                    arrays = {at: pair for at, pair in arrays.items() if at not in own}
            for at, (x, axis) in arrays.items():
                items[at] = Dense(x[(slice(None),) * axis + (slice(length),)].copy())
            held = held._replace(items=items)
            return True
        finally:
            self.put(held)

    def copy(self) -> State:
        return State(self.peek().form.number, dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.peek().form.number, dict(self))

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<state of {len(self)} tensors and numbers>" if self._box else "<state in use>"


def _in_use() -> ArgumentError:
    cause = "another call is using this state, or a call was interrupted while it updated it"
    return ArgumentError(cause, fix="give each thread its own, from new_state()")


def _position_of(held: Held, path: str) -> int:
    if path not in held.form.paths:
        raise KeyError(path)
    return held.form.paths.index(path)


def _item_of(value: Array | int | float) -> Item:
    if isinstance(value, np.ndarray):
        return Dense(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return bits_of(value) if isinstance(value, float) else value


def _number(path: str, value: Any, kind: Kind) -> int | float:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int and abs(value) <= LARGEST_NUMBER:
        return float(value) if kind == "float" else value
    if type(value) is float and kind == "float":
        return value
    raise ArgumentError(f"{path} must be {'a float' if kind == 'float' else 'an int'}, not {value!r}")


def _like(path: str, value: Any, old: Array) -> Array:
    new = np.asarray(value)
    if not hasattr(value, "dtype") and new.dtype.kind in "biuf":
        new = convert_array(new, from_numpy_dtype(old.dtype))
    if new.dtype.name != old.dtype.name:
        raise DTypeError(f"{path} must hold {old.dtype.name}, not {new.dtype.name}")
    if new.ndim != old.ndim:
        raise ShapeError(f"{path} must have {old.ndim} axes, but has the shape {list(new.shape)}")
    return new
