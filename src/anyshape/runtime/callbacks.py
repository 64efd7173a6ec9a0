"""Runs the opaque operators of a program. Generated code calls here, which retakes the GIL."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anyshape.errors import ShapeError
from anyshape.graph import Node, Value
from anyshape.graph.interpreter import call_node
from anyshape.schedule import Schedule
from anyshape.shapes import Symbol, evaluate
from anyshape.tensor import Tensor, TensorType
from anyshape.tensor.modes import no_grad

_WORDS = ctypes.POINTER(ctypes.c_int64)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, _WORDS, _WORDS)


class Callbacks:
    """`address` is that of `call_python(launch number, sizes, addresses)`, which returns whether it failed."""

    def __init__(self, schedule: Schedule) -> None:
        self._failure = failure = threading.local()

        def call_python(number: int, sizes: Any, addresses: Any) -> int:
            try:
                node = schedule.launches[number].opaque
                assert node is not None
                _run(node, dict(zip(schedule.symbols, sizes, strict=False)), iter(addresses))
            except BaseException as error:  # It cannot unwind through native frames.
                failure.error = error
                return 1
            return 0

        self._function = _SIGNATURE(call_python)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0

    def take_error(self) -> Any:
        """What an operator raised during this thread's last call."""
        return vars(self._failure).pop("error")


def _run(node: Node, sizes: Mapping[Symbol, int], addresses: Iterator[int]) -> None:
    def memory_of(value: Value) -> Any:
        shape = [evaluate(size, sizes) for size in value.sizes]
        count, address = int(np.prod(shape)) * value.dtype.itemsize, next(addresses)
        return np.frombuffer(memoryview((ctypes.c_char * count).from_address(address)), value.dtype.numpy).reshape(
            shape
        )

    # Copies, since the kernel may keep them or write to them, and the arena is reused.
    operands = {value: Tensor(memory_of(value).copy()) for value in dict.fromkeys(node.operands)}
    with no_grad():
        results = call_node(node, operands, sizes)
    targets = [Tensor(memory_of(value)) for value in node.results]
    given, promised = ([str(TensorType(x.sizes, x.dtype)) for x in tensors] for tensors in (results, targets))
    if given != promised:
        cause = f"{node.primitive} returned {', '.join(given)}, but its Meta kernel said {', '.join(promised)}"
        raise ShapeError(cause, at=node.at)
    for target, result in zip(targets, results, strict=True):
        target.numpy()[...] = result.numpy()
