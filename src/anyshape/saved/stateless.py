"""Whether a trace that stores things in Python attributes can do without them, as it must in a file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anyshape.capture.recorder import Captured
from anyshape.jit.results import Assembled, Fixed, FromSizes, Recipe
from anyshape.shapes import Symbol, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.conditions import symbols_in


def is_independent_of_earlier_calls(recording: Captured) -> bool:
    """It may keep its last result or count its calls, so long as nothing that it returns depends on them."""
    if len(recording.writes) > len(recording.carried):
        return False
    if any(position >= len(recording.example.shapes) for position in recording.input_order):
        return False
    if not all(_has_the_same_outline(place.contents, recipe) for place, recipe in recording.writes):
        return False
    return _symbols_in_use(recording).isdisjoint(_carried_numbers(recording))


def without_carried_numbers(recording: Captured) -> Captured:
    graph, carried = recording.graph, _carried_numbers(recording)
    symbols = tuple(symbol for symbol in graph.symbols if symbol not in carried)
    hints = {symbol: hint for symbol, hint in graph.hints.items() if symbol not in carried}
    order = [position for position in recording.number_order if position < len(recording.example.numbers)]
    return replace(recording, graph=replace(graph, symbols=symbols, hints=hints), number_order=order)


def _carried_numbers(recording: Captured) -> set[Symbol]:
    numbers = recording.graph.numbers
    pairs = zip(recording.number_order, numbers, strict=False)
    return {symbol for position, symbol in pairs if position >= len(recording.example.numbers)}


def _has_the_same_outline(value: Any, recipe: Recipe) -> bool:
    """Code can ask whether something is None without reading it."""
    if isinstance(recipe, Assembled):
        is_as_long = isinstance(value, tuple | list) and len(value) == len(recipe.parts)
        return is_as_long and all(map(_has_the_same_outline, value, recipe.parts.values()))
    return not isinstance(value, tuple) and (value is None) == (isinstance(recipe, Fixed) and recipe.value is None)


def _symbols_in_use(recording: Captured) -> set[Symbol]:
    nodes = recording.graph.nodes
    checks = [
        *recording.checks,
        *(check for node in nodes if node.binding_point for check in node.binding_point.checks),
    ]
    details = [check.error_template.details for check in checks if check.error_template]
    regions = [write.region for write in recording.write_backs]
    others = symbols_of(*sizes_in((*details, *regions, *_numbers_in(recording.result))))
    return set().union(others, *(node.symbols for node in nodes), *(symbols_in(check.condition) for check in checks))


def _numbers_in(recipe: Recipe) -> Iterator[Any]:
    if isinstance(recipe, FromSizes):
        yield recipe.number.expression
    elif isinstance(recipe, Assembled):
        for part in recipe.parts.values():
            yield from _numbers_in(part)
