"""Runs the opaque operators of a program. Generated code calls here, which retakes the GIL."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from anyshape.gpu import DeviceArray, device_named
from anyshape.graph import Node, Value
from anyshape.graph.interpreter import concrete_arguments, opaque_results
from anyshape.ops.opaque import Opaque
from anyshape.runtime.adapter import array_at, copy_of_memory
from anyshape.shapes import Symbol, evaluate
from anyshape.tensor import Tensor, TensorType
from anyshape.tensor.options import CPU

if TYPE_CHECKING:
    from anyshape.schedule import Schedule

_WORDS = ctypes.POINTER(ctypes.c_int64)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, _WORDS, _WORDS)


class BailOut(Exception):
    """A guard failed in mid-program. Nothing of the caller's has been written."""

    def __init__(self, reason: str, can_retrace: bool = True, is_speculated: bool = False) -> None:
        super().__init__(reason)
        self.can_retrace, self.is_speculated = can_retrace, is_speculated


class Callbacks:
    """`address` is that of `call_python(launch number, sizes, addresses)`, which returns whether it failed.

    An operator takes two launches. The first runs it and binds its results' sizes; the second, once the program has
    found memory for them, stores the results.
    """

    def __init__(self, schedule: Schedule, device: str) -> None:
        from anyshape.kernel.loops import PythonKernel

        self._pending = pending = threading.local()
        symbols = (*schedule.symbols, *schedule.inner_symbols)

        def call_python(number: int, words: Any, addresses: Any) -> int:
            try:
                kernel, _, node, _ = schedule.launches[number]
                assert node is not None and isinstance(kernel, PythonKernel)
                sizes = dict(zip(symbols, words, strict=False))
                if kernel.stores_results:
                    _store(node, vars(pending).pop("results"), sizes, iter(addresses), device)
                    return 0
                pending.results = results = _run(node, sizes, iter(addresses), device)
                found = (size for result in results for size in result.shape)
                for symbol, size in zip(node.binding_point.symbols if node.binding_point else (), found, strict=False):
                    words[symbols.index(symbol)] = size
            except BaseException as error:  # It cannot unwind through native frames.
                pending.error = error
                return 1
            return 0

        self._function = _SIGNATURE(call_python)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0

    def take_error(self) -> Any:
        """Returns and clears what an operator raised during this thread's last call, or None."""
        vars(self._pending).pop("results", None)
        return vars(self._pending).pop("error", None)


def _shape_of(value: Value, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in value.sizes)


def _run(node: Node, sizes: Mapping[Symbol, int], addresses: Iterator[int], device: str) -> list[Tensor]:
    assert isinstance(node.primitive, Opaque)
    read = array_at if device == CPU else partial(copy_of_memory, device)
    operands = {
        value: Tensor(read(next(addresses), _shape_of(value, sizes), value.dtype))
        for value in dict.fromkeys(node.operands)
    }
    results = opaque_results(*node.primitive.results(concrete_arguments(node.args, sizes, operands.__getitem__)))
    if [(x.ndim, x.dtype) for x in results] != [(len(value.sizes), value.dtype) for value in node.results]:
        raise _surprise(node, results)
    return results


def _store(
    node: Node, results: list[Tensor], sizes: Mapping[Symbol, int], addresses: Iterator[int], device: str
) -> None:
    for value, result in zip(node.results, results, strict=True):
        if _shape_of(value, sizes) != result.shape:
            raise _surprise(node, results)
        if device == CPU:
            array_at(next(addresses), result.shape, value.dtype)[...] = result.numpy()
        else:
            DeviceArray(device_named(device), next(addresses), result.shape, value.dtype, None).write(result.numpy())


def _surprise(node: Node, results: list[Tensor]) -> BailOut:
    given, expected = (", ".join(str(TensorType(x.sizes, x.dtype)) for x in xs) for xs in (results, node.results))
    source = "it returned when traced" if node.binding_point else "its Meta kernel says"
    reason = f"{node.primitive} at {node.at} returned {given}, and not the {expected} that {source}"
    return BailOut(reason, can_retrace=bool(node.binding_point))
