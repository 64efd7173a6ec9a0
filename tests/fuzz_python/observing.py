"""Takes a snapshot of all that a program can see, without changing any of it."""

import array
import collections
import contextlib
import contextvars
import functools
import io
import itertools
import operator
import os
import queue
import random
import threading
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from support import TOLERANCES

_ATOMS = (type(None), bool, int, float, str, bytes, range, torch.Size, np.generic)
_PRINTABLE = (bytearray, array.array, itertools.count)
_CACHE = type(functools.cache(abs))
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


class Numbers(NamedTuple):
    label: str
    values: np.ndarray


class Raised(NamedTuple):
    classes: list  # The exception's class comes first, and its bases follow.
    text: str


def agree(wanted, got):
    if isinstance(wanted, Numbers) and isinstance(got, Numbers):
        tolerance = TOLERANCES.get(wanted.values.dtype.name, 0)
        return wanted.label == got.label and (
            wanted.values.tobytes() == got.values.tobytes()
            or np.allclose(got.values, wanted.values, tolerance, tolerance, equal_nan=True)
        )
    if isinstance(wanted, Raised) and isinstance(got, Raised):
        return wanted.classes[0] in got.classes  # A handler for eager's error catches a subclass too.
    return type(wanted) is type(got) and wanted == got


def _attributes(value):
    found = dict(getattr(value, "__dict__", {}))
    found |= {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)}
    return {name: part for name, part in found.items() if not name.startswith("__") and name != "fast"}


def _cell_contents(cell):
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _numbers(tensor):
    """A clone only reads. `numpy()` of a weight itself counts as a write, and so would hide one that was missed."""
    label = f"{type(tensor).__name__} {tensor.dtype} {list(tensor.shape)} {getattr(tensor, 'scale', '')}"
    label += " requires_grad" * tensor.requires_grad
    return Numbers(label, tensor.detach().clone().numpy()) if type(tensor) in _TENSORS else label


def _memory(tensor, path, storages):
    """Describes the order of the axes, and the place in a storage that an earlier path has shown."""
    if not tensor.numel():
        return "empty"
    strides = {axis: step for axis, step in enumerate(tensor.stride()) if tensor.shape[axis] > 1}
    first, start, _ = storages.setdefault(
        id(storage := tensor.untyped_storage()), (path, tensor.storage_offset(), storage)
    )
    if first == path:  # A view of a value that nothing else shows is made dense.
        return f"axes {sorted(strides, key=strides.get, reverse=True) if all(strides.values()) else strides}"
    return f"strides {strides}, {tensor.storage_offset() - start} after {first}"


def _parts(value):
    """Returns what an object holds, by name."""
    match value:
        case os._Environ():
            return {name: value[name] for name in sorted(value) if name.startswith("FUZZ_")}
        case collections.ChainMap():
            return {"maps": value.maps}
        case Mapping():
            return {"keys": tuple(value), **{f"[{key!r}]": part for key, part in value.items()}}
        case list() | tuple() | collections.deque() | np.ndarray() | memoryview():
            return {"length": len(value), **{f"[{index}]": part for index, part in enumerate(value)}}
        case set() | frozenset():
            return {"members": tuple(sorted(value, key=repr))}
        case torch.nn.Module():
            public = {name: part for name, part in vars(value).items() if name[0] != "_" or name in _MODULE_FIELDS}
            return public | {"hooks": (len(value._forward_hooks), len(value._forward_pre_hooks))}
        case random.Random():
            return {"state": hash(value.getstate()[1])}
        case np.random.RandomState():
            return {"state": value.get_state()}
        case np.random.Generator():
            return {"state": value.bit_generator.state}
        case io.StringIO() | io.BytesIO():
            return {"text": value.getvalue(), "position": value.tell()}
        case queue.Queue():
            return {"queue": value.queue}
        case queue.SimpleQueue():
            return {"size": value.qsize()}
        case threading.Event():
            return {"is_set": value.is_set()}
        case contextvars.ContextVar():
            return {"value": value.get()}
        case weakref.ref():
            return {"target": value()}
        case functools.partial():
            return {"keywords": value.keywords}
        case types.CellType():
            return _cell_contents(value)
        case types.GeneratorType():
            return {"locals": value.gi_frame and dict(value.gi_frame.f_locals)}
        case Iterator():  # Where it gives no hint, its position shows in the next item that a step takes.
            return {"left": operator.length_hint(value, -1)}
        case _CACHE():  # A hit is not an effect, so hits are not counted.
            size = value.cache_info().currsize
            return {"size": size, "value": value() if size and not value.__wrapped__.__code__.co_argcount else None}
        case types.FunctionType() if value.__globals__["__name__"] == "program":
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            return _attributes(value) | cells | {"defaults": value.__defaults__}
        case type() if value.__module__ == "program":
            return _attributes(value) | {"base": value.__base__}
        case type() | types.FunctionType() | torch.utils.hooks.RemovableHandle():
            return {}
        case _:
            return _attributes(value) | {"class": value.__class__}


def snapshot(roots):
    """Returns a leaf for each path from the roots. An object that is met again is given as its first path."""
    leaves, seen, storages = {}, {}, {}

    def visit(path, value):
        if id(value) in seen:
            leaves[path] = f"the same object as {seen[id(value)][0]}"
        elif isinstance(value, torch.Tensor):
            seen[id(value)] = path, value
            leaves[path], leaves[f"{path} in memory"] = _numbers(value), _memory(value, path, storages)
            with contextlib.suppress(RuntimeError):  # A write to its base can leave a view without a history.
                if (value.is_leaf or value.retains_grad) and value.grad is not None:
                    leaves[f"{path}.grad"] = _numbers(value.grad)
        elif isinstance(value, np.ndarray) and value.dtype != object:
            leaves[path] = Numbers(f"array {value.dtype} {value.shape}", value.copy())
        elif isinstance(value, BaseException):
            leaves[path] = Raised([kind.__name__ for kind in type(value).__mro__], str(value)[:300])
        elif isinstance(value, _ATOMS + _PRINTABLE):
            leaves[path] = f"{type(value).__name__} {value!r}"
        else:
            if not isinstance(value, tuple | frozenset):
                seen[id(value)] = path, value
            leaves[path] = type(value).__name__
            for name, part in _parts(value).items():
                visit(path + "." * (name[0] != "[") + name, part)

    for name, root in roots.items():
        visit(name, root)
    return leaves
