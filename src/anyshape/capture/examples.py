"""A call without its data, so that the function can be traced again at other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from anyshape.call.library import Frontend, frontends
from anyshape.jit.arguments import Arguments
from anyshape.shapes.floats import float_of
from anyshape.support.pytree import map_leaves
from anyshape.tensor import DType


class Placeholder(int):
    """For one of the call's tensors, or one of its numbers. It is an int so that a `torch.Size` can hold it."""

    def __new__(cls, is_tensor: bool, position: int) -> Placeholder:
        return super().__new__(cls, position)

    def __init__(self, is_tensor: bool, position: int) -> None:
        self.is_tensor, self.position = is_tensor, position


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kinds: Sequence[tuple[Frontend, DType, str]]
    shapes: Sequence[tuple[int, ...]]
    numbers: Sequence[int | float]
    modes: dict[Frontend, Any]
    record_kinds: Sequence[type]  # With any, the call cannot be repeated.

    @staticmethod
    def of(arguments: Arguments) -> Example:
        args, kwargs, _, _ = arguments.replaced(
            {position: Placeholder(True, position) for position in range(len(arguments.tensors))},
            {position: Placeholder(False, position) for position in range(len(arguments.numbers))},
        )
        if records := arguments.records.positions:  # Keeping one would keep its tensors.
            args, kwargs = map_leaves((args, kwargs), lambda x: None if id(x) in records else x, records)
        pairs = zip(arguments.frontends, arguments.tensors, strict=True)
        kinds = [(frontend, frontend.dtype_of(x), frontend.device_of(x)) for frontend, x in pairs]
        shapes = [tuple(x.shape) for x in arguments.tensors]
        numbers = [float_of(n) if real else n for n, real in zip(arguments.numbers, arguments.is_float, strict=True)]
        modes = {frontend: frontend.mode() for frontend in frontends()}
        return Example(args, kwargs, kinds, shapes, numbers, modes, list(map(type, arguments.records.nodes[:1])))

    @contextmanager
    def repeated(self) -> Iterator[Arguments]:
        """With tensors of zeros, in the modes of the original call."""
        pairs = zip(self.kinds, self.shapes, strict=True)
        tensors = [frontend.placed(np.zeros(shape, dtype.numpy), device) for (frontend, dtype, device), shape in pairs]

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, Placeholder):
                return leaf
            return tensors[leaf.position] if leaf.is_tensor else self.numbers[leaf.position]

        with ExitStack() as stack:
            for frontend, mode in self.modes.items():
                stack.enter_context(frontend.in_mode(mode))
            yield Arguments(*map_leaves((self.args, self.kwargs), fill))
