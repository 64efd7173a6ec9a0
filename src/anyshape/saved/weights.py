"""Turns the arguments, the result and the weights of a trace into what a file can hold."""

from __future__ import annotations

import itertools
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from anyshape.archive.structures import CONSTANT_TYPES, Collection, Constant, Leaf, Structure
from anyshape.call.library import frontend_of
from anyshape.capture.examples import Placeholder
from anyshape.capture.recorder import Captured
from anyshape.errors import UnsupportedError
from anyshape.jit.results import Assembled, Fixed, FromArguments, FromOutputs, FromRecords, Recipe
from anyshape.runtime import TensorAdapter
from anyshape.runtime.adapter import MemoryExtent, array_at
from anyshape.runtime.fixed_weights import NamedWeight
from anyshape.shapes import Real
from anyshape.support.pytree import is_container, parts_of, path_to
from anyshape.tensor import Array
from anyshape.tensor.options import CPU


class StoredTensors:
    """Each stretch of memory once, however many weights show it."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._known: dict[Hashable, tuple[str, list[int]]] = {}
        self._places: dict[str, MemoryExtent] = {}

    def add_all(self, weights: Sequence[tuple[str | None, TensorAdapter, Any]]) -> list[NamedWeight]:
        # A weight gives its name and its order of axes to its transposes, and not the other way round.
        for weight in sorted(weights, key=lambda weight: not weight[1].memory_extent(weight[2]).is_row_major):
            self.add(*weight)
        return [self.add(*weight) for weight in weights]

    def add(self, name: str | None, adapter: TensorAdapter, tensor: Any, may_transpose: bool = True) -> NamedWeight:
        place = adapter.memory_extent(tensor)
        order = sorted(range(len(place.shape)), key=lambda axis: (place.strides[axis], place.shape[axis]))
        order = order if may_transpose else list(range(len(order)))
        axes = tuple((place.shape[axis], place.strides[axis]) for axis in order)
        key = place.address, axes, place.dtype, adapter.negates(tensor), may_transpose
        if key not in self._known:
            stem = name if name and name != "__metadata__" else "constant"
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            unique = next(name for name in names if name not in self.arrays)
            self._known[key], self._places[unique] = (unique, order), place
            self.arrays[unique] = _shared_array(adapter, tensor)
        stored, stored_order = self._known[key]
        transposition = tuple(stored_order[order.index(axis)] for axis in range(len(order)))
        return NamedWeight(stored, None if order == stored_order else transposition)

    def shares_memory(self, name: str) -> bool:
        place = self._places[name]
        return place.has_repeats or any(place.meets(own) for other, own in self._places.items() if other != name)


class _Owner:
    """Keeps a tensor's memory alive for as long as an array shows it."""

    def __init__(self, pinned: object, view: Array) -> None:
        self._pinned, self.__array_interface__ = pinned, view.reshape(-1).view(np.uint8).__array_interface__


def _shared_array(adapter: TensorAdapter, tensor: Any) -> Array:
    dense, dtype = adapter.dense(tensor), adapter.dtype_of(tensor)
    if adapter.device_of(tensor) != CPU:
        return adapter.copy_as_array(dense)
    if 0 in dense.shape:
        return np.empty(dense.shape, dtype.numpy)
    view = array_at(adapter.address(dense), dense.shape, dtype)
    return np.asarray(_Owner(adapter.pinned(dense), view)).view(dtype.numpy).reshape(view.shape)


class StructureMaker:
    def __init__(self, recording: Captured, tensors: StoredTensors) -> None:
        self._inputs, self._numbers, self._tensors = recording.input_order, recording.number_order, tensors

    def of_recipe(self, path: str, recipe: Recipe) -> Structure:
        if isinstance(recipe, Fixed):
            return self.of_value(path, recipe.value)
        if isinstance(recipe, Assembled):
            return _collection(path, recipe.kind, recipe.parts, self.of_recipe)
        if isinstance(recipe, FromOutputs):
            if recipe.present:
                raise UnsupportedError(
                    f"this program cannot be saved, because {path} is complex, and a file has no such dtype",
                    fix="return torch.view_as_real() of it",
                )
            return Leaf("output", recipe.position)
        if isinstance(recipe, FromArguments):
            if recipe.position not in self._inputs:
                raise UnsupportedError(f"this program cannot be saved, because {path} is state from an earlier call")
            return Leaf("input", self._inputs.index(recipe.position))
        assert not isinstance(recipe, FromRecords), "a trace that has records is not saved"
        if isinstance(formula := recipe.number.expression, Real):
            return Leaf("real", formula.bits)
        return Leaf("bool" if recipe.number.builtin is bool else "int", formula)

    def of_value(self, path: str, value: Any) -> Structure:
        if isinstance(value, Placeholder):
            order = self._inputs if value.is_tensor else self._numbers
            return Leaf("input" if value.is_tensor else "number", order.index(value.position))
        if frontend := frontend_of(type(value)):
            stored = self._tensors.add(None, frontend, value)
            return Leaf("tensor", self._tensors.add(None, frontend, value, not stored.axes).name)
        if is_container(type(value)):
            return _collection(path, type(value), parts_of(value), self.of_value)
        return _constant(path, value)


def _constant(path: str, value: Any) -> Constant:
    plain = value.item() if isinstance(value, np.generic) else value
    if type(plain) not in CONSTANT_TYPES:
        fix = "compile a function that supplies this argument itself, or leaves this out of its result"
        raise UnsupportedError(
            f"this program cannot be saved, because {path} is a {type(value).__name__}, which a file cannot hold",
            because=["it holds tensors, numbers, text and None, and tuples, lists, dicts and records of those"],
            fix=f"{fix}, as use_cache=False does with a decoder's cache" if path.startswith("result") else fix,
        )
    return Constant(plain)


def _collection(
    path: str, kind: type, parts: Mapping[tuple[bool, Any], Any], convert: Callable[[str, Any], Structure]
) -> Structure:
    if issubclass(kind, UserDict | UserList):
        return convert(path, parts[True, "data"])
    converted = {part: convert(path_to(path, part), item) for part, item in parts.items()}
    items = {key: item for (is_attribute, key), item in converted.items() if not is_attribute}
    attributes = [(name, item) for (is_attribute, name), item in converted.items() if is_attribute]
    bases: dict[str, Any] = {"dict": dict, "tuple": tuple, "list": list | deque}
    base = next((name for name, own in bases.items() if issubclass(kind, own)), "object")
    names = items if base == "dict" else getattr(kind, "__match_args__", ()) if base == "tuple" else ()
    keys = [_constant(f"a key of {path}", key) for key in names] if len(names) == len(items) else []
    origin = None if kind.__module__ == "builtins" else (kind.__module__, kind.__qualname__)
    return Collection(base, list(items.values()), keys, attributes, origin)
