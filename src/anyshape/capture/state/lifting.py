"""Lifted state: what a function keeps from call to call, such as `self.last = y` or `self.position += len(x)`.

Once a trace has put new tensors or numbers in place of old ones, later traces take what that slot holds as one more
argument, and give what it should hold as one more result. So they stay valid although the slot changes at every call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from anyshape.call.library import frontend_of
from anyshape.capture.state.sources import Name, Slot, Source, Whole
from anyshape.graph import Graph
from anyshape.shapes import Size, SizeCheck, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.conditions import comparisons_of

_LIFTED = object()


class _Rest(Whole):
    """A dict, apart from the values of its lifted keys."""

    add_guards = Source.add_guards

    def __init__(self, whole: Whole, keys: set[Hashable]) -> None:
        self._keys = keys
        super().__init__(whole.container, whole.is_attribute)

    def read(self) -> list[Any]:
        pairs = self.container.items()
        return [item for key, value in pairs for item in (key, _LIFTED if key in self._keys else value)]


def rebound_slots(sources: Sequence[Source]) -> set[Hashable]:
    """Returns the identities of the slots that held tensors or numbers, and now hold others."""
    found: set[Hashable] = set()
    for source in sources:
        if isinstance(source, Slot) and _holds_inputs(source.contents[0]) and source.has_changed():
            found.add(source.identity)
        elif isinstance(source, Whole) and isinstance(source.container, dict):
            for key, old in zip(source.contents[::2], source.contents[1::2], strict=True):
                if _holds_inputs(old) and source.container.get(key) is not old:
                    found.add((id(source.container), key))
    return found


def split_off_slots(sources: list[Source], identities: set[Hashable]) -> tuple[list[Slot], list[Source]]:
    """Returns the slots with these identities that can be lifted, and sources for all other state."""
    slots: dict[Hashable, Slot] = {}
    for source in sources if identities else ():
        if isinstance(source, Slot):
            candidates = [source] if source.identity in identities else []
        elif isinstance(source, Whole) and isinstance(owner := source.container, dict):
            candidates = [Name(owner, key) for key in owner if (id(owner), key) in identities]
        else:
            continue
        slots.update((slot.identity, slot) for slot in candidates if _can_be_lifted(slot.contents[0]))
    owners = {id(slot.owner) for slot in slots.values()}
    rest: list[Source] = []
    for source in sources:
        if isinstance(source, Whole) and id(source.container) in owners:
            rest.append(_Rest(source, {slot.name for slot in slots.values() if slot.owner is source.container}))
        elif not (isinstance(source, Slot) and source.identity in slots):
            rest.append(source)
    return list(slots.values()), rest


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
    """The code gets a copy, so it must be something that cannot be changed in place."""
    if isinstance(value, tuple):
        return not getattr(value, "__dict__", None) and all(map(_can_be_lifted, value))
    return value is None or _holds_inputs(value)


def _holds_inputs(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_inputs, value))
    return type(value) in (int, float) or frontend_of(type(value)) is not None
