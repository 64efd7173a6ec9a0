"""The order in which a traced tensor's axes would lie in memory in eager code, so that a result can be given it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import TypeAlias

from anyshape.graph.aliases import Alias
from anyshape.graph.ir import Node
from anyshape.ops.views import Detach, Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.tensor import Sizes

Order: TypeAlias = tuple[int, ...]  # These are the axes, from the slowest to the fastest.
# These compare as the strides do. An axis that is broadcast has 0.
Steps: TypeAlias = tuple[int, ...]
Rule: TypeAlias = Callable[[int, Sequence[Steps]], Order]  # It takes the result's rank and the operands' steps.


def order_of(steps: Sequence[int]) -> Order:
    return pointwise_order(len(steps), [tuple(steps)])


def order_in_memory(sizes: Sequence[int], strides: Sequence[int]) -> Order:
    """Leaves out the axes along which a real tensor is broadcast, since those decide no result's order."""
    steps = [abs(step) * (size != 1) for size, step in zip(sizes, strides, strict=True)]
    return tuple(axis for axis in order_of(steps) if steps[axis])


def is_in_order(order: Order) -> bool:
    return list(order) == sorted(order)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def pointwise_order(rank: int, operands: Sequence[Steps]) -> Order:
    """Of two axes, the first operand that is broadcast along neither says which is slower."""
    aligned = [(0,) * (rank - len(steps)) + steps for steps in operands if len(steps) <= rank]
    order = list(range(rank))
    for start in reversed(range(rank - 1)):
        at = start
        for later in range(start + 1, rank):
            pairs = ((steps[order[at]], steps[order[later]]) for steps in aligned)
            if (pair := next((pair for pair in pairs if all(pair)), None)) is None:
                continue
            if pair[0] >= pair[1]:
                break
            order[at], order[later], at = order[later], order[at], later
    return tuple(order)


def steps_in(order: Order, sizes: Sizes) -> Steps:
    return tuple(len(order) - order.index(at) if size != 1 and at in order else 0 for at, size in enumerate(sizes))


class DimOrders:
    """A tensor that has no rule, and is no view, is row-major."""

    def __init__(self) -> None:
        self._rules: dict[Alias, tuple[Rule, Sequence[Alias]]] = {}

    def note(self, result: Alias, rule: Rule, operands: Sequence[Alias] = ()) -> None:
        self._rules[result] = rule, operands

    def leading_to(self, results: Iterable[Alias]) -> tuple[DimOrders, set[Alias]]:
        """Returns the rules that these depend on, and all the tensors that those start from."""
        kept, found, pending = DimOrders(), set[Alias](), list(results)
        while pending:
            if (alias := pending.pop()) not in found:
                found.add(alias)
                pending += [alias.source[0]] if alias.source else self._rules.get(alias, (None, ()))[1]
        kept._rules = {alias: rule for alias, rule in self._rules.items() if alias in found}
        return kept, found

    def solve(self, given: Mapping[Alias, Order], results: Iterable[Alias]) -> list[Order]:
        known = {alias: steps_in(order, alias.sizes) for alias, order in given.items()}

        def steps_of(alias: Alias) -> Steps:
            views = []
            while alias not in known and alias.source:
                alias, view = alias.source
                views.append(view)
            steps = known.get(alias) or steps_in(tuple(range(len(alias.sizes))), alias.sizes)
            for view in reversed(views):
                steps = _through(view, steps)
            return steps

        for alias, (rule, operands) in self._rules.items():
            known[alias] = steps_in(rule(len(alias.sizes), list(map(steps_of, operands))), alias.sizes)
        return [order_of(steps_of(alias)) for alias in results]


def _through(view: Node, steps: Steps) -> Steps:
    primitive, sizes = view.primitive, view.result.sizes
    if isinstance(primitive, Permute):
        return tuple(steps[axis] for axis in view.arg("axes"))
    if isinstance(primitive, Slice | Detach | Expand):
        return (0,) * (len(sizes) - len(steps)) + tuple(
            0 if size == 1 else step for size, step in zip(sizes[len(sizes) - len(steps) :], steps, strict=True)
        )
    order = _reshaped(view.source.sizes, steps, sizes) if isinstance(primitive, Reshape | StrictReshape) else None
    return steps_in(order or tuple(range(len(sizes))), sizes)


def _reshaped(sizes: Sizes, steps: Steps, wanted: Sizes) -> Order | None:
    """Returns None if the reshape needs a copy. Both shapes are cut wherever they have covered as many elements."""
    ends, new_ends = list(accumulate(sizes, mul)), list(accumulate(wanted, mul))
    order = [axis for axis in order_of(steps) if sizes[axis] != 1]
    places: list[int] = []
    group: list[int] = []
    for axis in sorted(order):
        group.append(order.index(axis))
        if ends[axis] in new_ends[len(places) :]:
            if group != list(range(group[0], group[0] + len(group))):
                return None
            places += [group[0]] * (new_ends.index(ends[axis], len(places)) + 1 - len(places))
            group = []
    places += [len(order)] * (len(wanted) - len(places))
    return None if group else tuple(sorted(range(len(wanted)), key=places.__getitem__))
