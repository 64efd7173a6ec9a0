"""Finds the calls of `view` that eager's strides forbid. Graph values have none, so a program would allow them."""

from __future__ import annotations

from itertools import accumulate, pairwise
from operator import mul
from typing import Any

from anyshape.graph.aliases import Alias
from anyshape.graph.dim_orders import Order, Rule, inverse, is_in_order, pointwise_order, steps_in
from anyshape.graph.strides import row_major
from anyshape.ops.rules import replaced
from anyshape.ops.views import Contiguous, Detach, Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.shapes import Size, any_of, eq, product
from anyshape.tensor import Sizes


class KnownLayouts:
    """Follows eager's strides where they are certain for the traced call. Unlike `eager_layout`, it adds no guard."""

    def __init__(self) -> None:
        self._orders: dict[Alias, Order] = {}
        self._dense: set[Alias] = set()  # These have no gaps and no repeats, in whatever order their axes lie.

    def note_dense(self, alias: Alias) -> None:
        self._dense.add(alias)

    def is_dense(self, alias: Alias) -> bool:
        for one in alias.lineage():
            if one in self._dense:
                return True
            if one.source and not isinstance(one.source[1].primitive, Reshape | StrictReshape | Permute | Contiguous):
                break
        return False

    def note_row_major(self, alias: Alias) -> None:
        self._orders[alias] = tuple(range(len(alias.sizes)))

    def note(self, result: Alias, rule: Rule, operands: list[Alias]) -> None:
        """The order is certain if those of all operands are. Only the pointwise rule is exact for every order."""
        found = [self._order_of(operand) for operand in operands]
        if rule is not pointwise_order and not all(order is not None and is_in_order(order) for order in found):
            return
        steps = [steps_in(order, x.sizes) for order, x in zip(found, operands, strict=True) if order is not None]
        if len(steps) == len(operands):
            self._orders[result] = rule(len(result.sizes), steps)

    def conditions_to_view(self, alias: Alias, wanted: Sizes) -> list[Any]:
        """Returns what must hold for a view: neighbouring axes stay apart, or else one steps evenly into the other."""
        if (strides := self._strides_of(alias)) is None:
            return []
        sizes, ends = alias.sizes, list(accumulate(wanted, mul))
        axes = [axis for axis in zip(sizes, strides, accumulate(sizes, mul), strict=True) if axis[0] != 1]
        return [
            any_of(eq(step, n * inner), eq(size, 1), eq(n, 1), eq(product(sizes), 0), *(eq(end, x) for x in ends))
            for (size, step, end), (n, inner, _) in pairwise(axes)
            if step != n * inner and end not in ends
        ]

    def _order_of(self, alias: Alias) -> Order | None:
        if len(alias.sizes) < 2 or alias in self._orders:
            return self._orders.get(alias, tuple(range(len(alias.sizes))))
        if not alias.source or (order := self._order_of(alias.source[0])) is None:
            return None
        if isinstance((view := alias.source[1]).primitive, Permute):
            return tuple(map(inverse(view.arg("axes")).__getitem__, order))
        if isinstance(view.primitive, Slice | Detach):
            return order
        return tuple(range(len(alias.sizes))) if self._strides_of(alias) == row_major(alias.sizes) else None

    def _strides_of(self, alias: Alias) -> Sizes | None:
        if (order := self._orders.get(alias)) is not None:
            dense = row_major(tuple(alias.sizes[axis] for axis in order))
            return tuple(dense[at] for at in inverse(order))
        if not alias.source:
            return None
        (source, view), sizes = alias.source, alias.sizes
        if isinstance(view.primitive, Contiguous):
            return row_major(sizes)
        if (strides := self._strides_of(source)) is None or isinstance(view.primitive, Detach):
            return strides
        if isinstance(view.primitive, Permute):
            return tuple(strides[axis] for axis in view.arg("axes"))
        if isinstance(view.primitive, Slice):
            return replaced(strides, view.arg("axis"), strides[view.arg("axis")] * view.arg("step"))
        if isinstance(view.primitive, Expand):
            pairs = zip(source.sizes, strides, sizes[len(sizes) - len(strides) :], strict=True)
            kept = [step if old == new else 0 if old == 1 else None for old, step, new in pairs]
            return None if None in kept else (0,) * (len(sizes) - len(kept)) + tuple(x for x in kept if x is not None)
        if not isinstance(view.primitive, Reshape | StrictReshape):
            return None
        return row_major(sizes) if strides == row_major(source.sizes) else _split(source.sizes, strides, sizes)


def _split(sizes: Sizes, strides: Sizes, wanted: Sizes) -> Sizes | None:
    """Returns the strides after a reshape that only splits axes, or adds or drops those of size one."""
    axes, found = [axis for axis in zip(sizes, strides, strict=True) if axis[0] != 1], list[Size]()
    covered: Size = 1
    for size in reversed(wanted):
        found.append(axes[-1][1] * covered if axes else 1)
        covered *= size
        if axes and covered == axes[-1][0]:
            axes, covered = axes[:-1], 1
    return None if axes else tuple(reversed(found))
