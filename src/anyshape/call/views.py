"""Views of real tensors, which give a call's results the memory and the strides that they have in eager code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anyshape.graph.aliases import Alias
from anyshape.graph.dim_orders import DimOrders, Order, inverse, is_in_order
from anyshape.ops.views import strided_key
from anyshape.tensor import Array

# Each takes a tensor and whole numbers. Files hold these names, so each must refuse numbers that do not fit.
ViewFunctions: TypeAlias = Mapping[str, Callable[..., Any]]


def _windows(x: Array, axis: int, size: int, step: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, size, axis, writeable=x.flags.writeable and step >= size)
    return np.moveaxis(windows[(*[slice(None)] * axis, slice(None, None, step))], -1, axis + 1)


ARRAY_VIEWS: ViewFunctions = {
    "slice": lambda x, *numbers: x[strided_key(*numbers)],
    "permute": lambda x, *axes: x.transpose(axes),
    "reshape": lambda x, *sizes: x.reshape(sizes),
    "expand": lambda x, *sizes: np.broadcast_to(x, sizes),
    "contiguous": lambda x: np.asarray(x, order="C"),
    "detach": lambda x: x,
    "untracked": lambda x: x,
    "windows": _windows,
    "diagonal": lambda x: np.einsum("...ii->...i", x),
}


class ResultOrders:
    """The order of the axes of each output in memory. The program stores them as row-major arguments would have it."""

    def __init__(
        self,
        rules: DimOrders,
        weights: Mapping[Alias, Order],
        inputs: Mapping[int, Alias],
        outputs: Mapping[int, Alias],
    ) -> None:
        """`inputs` and `outputs` are by position."""
        rules, reached = rules.leading_to(outputs.values())
        inputs = {at: alias for at, alias in inputs.items() if alias in reached and len(alias.sizes) > 1}
        self.inputs = tuple(inputs)  # The order of these matters.

        def solve(orders: Sequence[Order]) -> dict[int, Order]:
            given = {**weights, **dict(zip(inputs.values(), orders, strict=False))}
            return dict(zip(outputs, rules.solve(given, outputs.values()), strict=True))

        stored = solve(())
        self.stored = {at: order for at, order in stored.items() if not is_in_order(order)}
        self.changed = lru_cache(16)(lambda orders: [x for x in solve(orders).items() if x[1] != stored[x[0]]])


class Arranger(NamedTuple):
    """Gives outputs their eager order. What it returns is no view to autograd, so it may be written to."""

    orders: ResultOrders
    dim_orders: Sequence[Callable[[Any], Order]]  # There is one for each argument.
    views: Sequence[ViewFunctions]  # There is one for each output.

    def arrange(self, outputs: list[Any], arguments: Sequence[Any] | None) -> None:
        """`arguments` is None if all are row-major. Otherwise some outputs may have to be copied."""
        for at, order in self.orders.stored.items():
            outputs[at] = self._turned_back(at, outputs[at], order)
        if arguments:
            for at, order in self.orders.changed(tuple(self.dim_orders[x](arguments[x]) for x in self.orders.inputs)):
                views = self.views[at]
                outputs[at] = self._turned_back(at, views["contiguous"](views["permute"](outputs[at], *order)), order)

    def _turned_back(self, at: int, stored: Any, order: Order) -> Any:
        return self.views[at]["detach"](self.views[at]["permute"](stored, *inverse(order)))
