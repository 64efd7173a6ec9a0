"""Lifted state: what a function keeps from call to call, such as `self.last = y` or `self.position += len(x)`.

Once a trace has put new tensors or numbers in place of old ones, later traces take what that slot holds as one more
argument, and give what it should hold as one more result. So they stay valid although the slot changes at every call.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

from anyshape.call.arguments import is_plain_object
from anyshape.call.library import frontend_of
from anyshape.call.tree import holder_of
from anyshape.capture.allowlist import is_immutable
from anyshape.capture.state.containers import Items
from anyshape.capture.state.sources import Slot, Source
from anyshape.graph import Graph
from anyshape.shapes import Size, SizeCheck, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.conditions import comparisons_of
from anyshape.support.pytree import unnested

_MOST_ITEMS = 1 << 10  # Each call reads a lifted container item by item.


class _Held(Slot):
    """A list whose items the code replaces. It is lifted whole, and stays the same list."""

    def read(self) -> list[Any]:
        return [self.owner]

    def write(self, contents: Sequence[Any]) -> None:
        pass


def slots_to_lift(changed: Iterable[Source]) -> dict[Hashable, Slot]:
    """Returns the slots that held tensors or numbers, and now hold others."""
    slots: list[Slot] = []
    for source in changed:
        if isinstance(source, Slot) and _holds_inputs(source.contents[0]):
            slots.append(source)
        elif isinstance(source, Items) and type(source.container) is list and _holds_inputs(source.contents):
            slots += [_Held(source.container, None, source.path)] * (len(source.contents) == len(source.container))
    return {slot.identity: slot for slot in slots}


def set_from_outside(changed: Sequence[Source]) -> list[Slot]:
    """Returns the slots that the caller has given other numbers or tensors, unless it has loaded new weights."""
    slots = [x for x in changed if isinstance(x, Slot) and type(x.contents[0]) is type(x.read()[0])]
    values = [slot.contents[0] for slot in slots]
    if any((own := frontend_of(type(value))) and own.is_weight(value) for value in values):
        return []
    return [
        x for x, value in zip(slots, values, strict=True) if type(value) in (int, float) or frontend_of(type(value))
    ]


def replaced_objects(changed: Iterable[Source]) -> list[object]:
    """Returns the tensors and the objects that these sources held, and hold no longer."""
    found: list[object] = []
    for source in changed:
        kept = set(map(id, unnested(source.read())))
        found += (x for x in unnested(source.contents) if id(x) not in kept and may_hold_memory(x))
    return found


def may_hold_memory(value: object) -> bool:
    is_function = isinstance(value, FunctionType) and not value.__closure__
    return not (is_function or isinstance(value, type | BuiltinFunctionType) or is_immutable(type(value)))


def liftable_now(slots: Iterable[Slot]) -> list[Slot]:
    """Returns copies of those slots whose present values can be lifted."""
    copies = list(map(copy.copy, slots))
    for slot in copies:
        slot.contents = slot.read()
    return [slot for slot in copies if _can_be_lifted(slot.contents[0])]


def drop_unread_inputs(
    graph: Graph, checks: Sequence[SizeCheck], sizes: Sequence[Size], order: list[int], first_lifted: int
) -> list[int]:
    """Keeps a slot that is only written from costing a second program. Returns the rest of the inputs' `order`."""
    operands = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    checks = [*checks, *(check for node in graph.nodes if node.binding_point for check in node.binding_point.checks)]
    conditions = [part.difference for check in checks for part in comparisons_of(check.condition)]
    symbols = symbols_of(*sizes, *conditions, *sizes_in(tuple(node.args for node in graph.nodes)))
    own = iter(graph.symbols)
    inputs = [(at, value, [next(own) for _ in value.sizes]) for at, value in zip(order, graph.inputs, strict=False)]
    kept = [
        (at, value, axes)
        for at, value, axes in inputs
        if at < first_lifted or value in operands or not symbols.isdisjoint(axes)
    ]
    graph.inputs = [*(value for _, value, _ in kept), *graph.inputs[len(order) :]]
    graph.symbols = (*(axis for _, _, axes in kept for axis in axes), *own)
    return [at for at, _, _ in kept]


def _can_be_lifted(value: object) -> bool:
    """The code gets a copy of a tuple, so nothing in one may be mutable. A list or a dict is filled in place."""
    if isinstance(value, tuple):
        return not getattr(value, "__dict__", None) and all(map(_can_be_lifted, value))
    return value is None or _holds_inputs(value)


def _holds_inputs(value: Any, depth: int = 4) -> bool:
    if isinstance(value, tuple) or type(value) in (list, dict) or is_plain_object(value):
        items = value if isinstance(value, tuple | list) else holder_of(value).values()
        return depth > 0 and len(items) <= _MOST_ITEMS and any(_holds_inputs(item, depth - 1) for item in items)
    return type(value) in (int, float) or frontend_of(type(value)) is not None
