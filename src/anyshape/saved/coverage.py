"""Guard coverage: finds the sizes that only a Python branch keeps a trace from serving, and traces there too.

A file has no Python to fall back on. Most such branches, like transformers' `length > 1`, lead to the same graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from anyshape.capture.examples import Example
from anyshape.capture.outcomes import Captured
from anyshape.shapes import SizeCheck, Symbol, evaluate
from anyshape.shapes.conditions import comparisons_of, holds, symbols_in
from anyshape.shapes.expr import atoms_of, terms_of
from anyshape.shapes.floats import bits_of
from anyshape.shapes.knowledge import Knowledge
from anyshape.shapes.numpy_scalars import FLOAT_TYPES

_MOST_ATTEMPTS = 16
_SMALL_SIZES = range(1, 17)

Values = Mapping[Symbol, int]


def with_guard_coverage(traces: Sequence[Captured], record: Callable[[Example], Captured]) -> list[Captured]:
    """Returns the traces, and more for the other sides of their guards where those have the same graphs."""
    found, attempts = list(traces), 0
    refused: list[Captured] = []
    for captured in found:  # The list grows meanwhile.
        for values in _across_guards(captured):
            if attempts == _MOST_ATTEMPTS or any(_serves(other, captured, values) for other in (*found, *refused)):
                continue
            attempts += 1
            with suppress(Exception):  # The code does not run at those sizes, so there is nothing to cover.
                new = record(_example_at(captured, values))
                is_harmless = new.signature.graph.fingerprint() == captured.signature.graph.fingerprint()
                (found if is_harmless else refused).append(new)
    return found


def serves_example(captured: Captured, example: Example) -> bool:
    return not captured.is_speculated and sizes_if_served(captured, example) is not None


def sizes_if_served(captured: Captured, example: Example) -> Values | None:
    """Returns the values of the trace's symbols, if the example passes all checks that do not depend on data."""
    if (captured.example.spec, captured.example.kinds) != (example.spec, example.kinds):
        return None
    values = _values_at(captured, example)
    return values if _all_hold(captured.signature.checks, values) else None


def _values_at(captured: Captured, example: Example) -> dict[Symbol, int]:
    numbers = (example.numbers[position] for position in captured.signature.number_order)
    sizes = (size for position in captured.signature.input_order for size in example.shapes[position])
    values = [*sizes, *(bits_of(n) if type(n) in FLOAT_TYPES else int(n) for n in numbers)]
    return dict(zip(captured.signature.graph.symbols, values, strict=True))


def _all_hold(checks: Sequence[SizeCheck], values: Values) -> bool:
    try:
        return all(holds(check.condition, values) for check in checks)
    except ZeroDivisionError:
        return False


def _serves(other: Captured, captured: Captured, values: Values) -> bool:
    one, own = other.signature, captured.signature
    is_alike = (one.arguments, one.lifted, one.graph.symbols) == (own.arguments, own.lifted, own.graph.symbols)
    return is_alike and _all_hold(one.checks, values)


def _across_guards(captured: Captured) -> Iterator[Values]:
    """Yields for each guard some values that fail it, and meet the graph's facts and the checks before it."""
    graph, checks, seen = captured.signature.graph, captured.signature.checks, _values_at(captured, captured.example)
    knowledge, facts = Knowledge(dict.fromkeys(graph.symbols, 0)), [SizeCheck(fact, None) for fact in graph.facts]
    for fact in graph.facts:
        knowledge.learn(fact)

    def moved(symbol: Symbol, value: int) -> Values:
        """Sizes that the facts tie to this one follow it."""
        free = seen | {symbol: value}
        return {size: evaluate(knowledge.simplify(size), free) for size in graph.symbols}

    for position, guard in enumerate(checks):
        if guard.error_template or guard.condition in graph.facts:
            continue
        symbols = sorted((s for s in symbols_in(knowledge.reduce(guard.condition)) if not s.is_float), key=str)
        for symbol, value in itertools.product(symbols, _turning_points(guard, seen)):
            with suppress(ZeroDivisionError):
                values = moved(symbol, value)
                is_possible = all(size.low <= n <= size.high for size, n in values.items())
                if is_possible and not _all_hold([guard], values) and _all_hold([*checks[:position], *facts], values):
                    yield values
                    break


def constants_in(guard: SizeCheck) -> list[int]:
    differences = [comparison.difference for comparison in comparisons_of(guard.condition)]
    parts = [*differences, *(operand for size in differences for atom in atoms_of(size) for operand in atom.operands)]
    return [abs(coefficient) for part in parts for _, coefficient in terms_of(part)]


def _turning_points(guard: SizeCheck, seen: Values) -> list[int]:
    """Returns where a guard may change its answer: at small sizes, and next to its constants and the sizes seen."""
    landmarks = [*constants_in(guard), *map(seen.get, symbols_in(guard.condition))]
    near = (n + step for n in sorted(filter(None, landmarks)) if abs(n) < 2**31 for step in (1, 0, -1))
    return list(dict.fromkeys([*_SMALL_SIZES, *(n for n in near if n), 0]))


def _example_at(captured: Captured, values: Values) -> Example:
    example, following = captured.example, map(values.__getitem__, captured.signature.graph.symbols)
    shapes, numbers = list(example.shapes), list(example.numbers)
    for position in captured.signature.input_order:
        shapes[position] = tuple(next(following) for _ in shapes[position])
    for position, value in zip(captured.signature.number_order, following, strict=True):
        kind = type(numbers[position])
        numbers[position] = numbers[position] if kind in FLOAT_TYPES else kind(value)
    return example._replace(shapes=shapes, numbers=numbers, data=())
