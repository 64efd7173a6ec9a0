"""Sizes and conditions. Each program has one table of formulas, so a part that they share is written once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from anyshape.archive import limits
from anyshape.archive.fields import malformed, position, shown, tagged, too_new, typed
from anyshape.shapes import Condition, Size, Symbol, all_of, any_of, floor_div, maximum, minimum, product, total
from anyshape.shapes.conditions import Junction, compare
from anyshape.shapes.expr import Atom, Call, Expr, Extremum, FloorDiv, terms_of
from anyshape.shapes.floats import FUNCTIONS, call

_OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {"floor_div": floor_div, "min": minimum, "max": maximum}
_TAKE_TWO = frozenset({"add", "sub", "mul", "div", "min", "max", "eq", "lt", "le", "atan2", "pow"})


class FormulaWriter:
    def __init__(self) -> None:
        self.table: list[Any] = []
        self._positions: dict[Expr, int] = {}

    def size(self, size: Size) -> Any:
        return size if isinstance(size, int) else {"size": self.position(size)}

    def position(self, size: Expr) -> int:
        if size not in self._positions:
            self.table.append(self._entry(size))
            self._positions[size] = len(self.table) - 1
        return self._positions[size]

    def condition(self, condition: Condition) -> Any:
        if isinstance(condition, bool):
            return condition
        if isinstance(condition, Junction):
            return {"all" if condition.needs_all else "any": list(map(self.condition, condition.parts))}
        return {condition.relation: self.size(condition.difference)}

    def _entry(self, size: Expr) -> Any:
        if isinstance(size, Symbol):
            return {"symbol": size.text}
        if not isinstance(size, Atom):
            return {"sum": [[c, *map(self.size, monomial)] for monomial, c in size.terms]}
        operands = list(map(self.size, size.operands))
        if isinstance(size, Call):
            return {"call": [size.function, *operands]}
        assert isinstance(size, Extremum | FloorDiv)
        return {("max" if size.is_max else "min") if isinstance(size, Extremum) else "floor_div": operands}


class FormulaReader:
    """Builds every formula again through the algebra. A symbol gets its range from whatever binds it."""

    def __init__(self, table: list[Any]) -> None:
        self._table = table
        self._sizes: dict[int, Size] = {}

    def name_of_unbound(self, data: object) -> str:
        at = position(data, len(self._table), "size")
        kind, name = tagged(self._table[at], "a size")
        if kind != "symbol" or at in self._sizes:
            raise malformed(f"the size {at} is not a symbol, or is bound twice")
        return shown(name, "the name of a symbol")

    def bind(self, at: int, size: Size) -> None:
        self.name_of_unbound(at)
        self._sizes[at] = size

    def size(self, data: object, depth: int = 0) -> Size:
        if not isinstance(data, dict):
            return typed(data, int, "a size")
        kind, body = tagged(data, "a size")
        if kind != "size":
            raise too_new(f"a size is of the kind {kind!r}")
        at = position(body, len(self._table), "size")
        if at not in self._sizes:
            limits.SIZE_DEPTH.check(depth)
            size = self._sizes[at] = self._build(*tagged(self._table[at], "a size"), depth + 1)
            limits.TERMS.check(len(terms_of(size)))
            for monomial, c in terms_of(size):
                typed(c, int, "a coefficient")
                limits.DEGREE.check(len(monomial))
                limits.SIZE_DEPTH.check(max((atom.depth for atom in monomial), default=0))
        return self._sizes[at]

    def condition(self, data: object, depth: int = 0) -> Condition:
        limits.NESTING.check(depth)
        if isinstance(data, bool):
            return data
        kind: Any
        kind, body = tagged(data, "a condition")
        if kind in ("all", "any"):
            parts = typed(body, list, "the parts of a condition")
            limits.CHECKS.check(len(parts))
            return (all_of if kind == "all" else any_of)(*(self.condition(part, depth + 1) for part in parts))
        if kind not in ("==", "!=", ">="):
            raise too_new(f"a condition is of the kind {kind!r}")
        return compare(self.size(body), kind)

    def _build(self, kind: str, body: Any, depth: int) -> Size:
        if kind == "symbol":
            raise malformed(f"the symbol {body!r} is used where it has no value")
        if kind not in ("sum", "call", *_OPERATIONS):
            raise too_new(f"a size is of the kind {kind!r}")
        parts = typed(body, list, "the parts of a size")
        limits.TERMS.check(len(parts))
        if kind == "sum":
            return total(bounded_product(self.size(n, depth) for n in typed(term, list, "a term")) for term in parts)
        name = typed(parts[0], str, "a function") if kind == "call" else None
        if name is not None and name not in FUNCTIONS:
            raise too_new(f"a size uses the function {name!r}")
        operands = [self.size(part, depth) for part in parts[name is not None :]]
        if len(operands) != (2 if name is None or name in _TAKE_TWO else 1):
            raise malformed(f"{name or kind} cannot take {len(operands)} operands")
        return _OPERATIONS[kind](*operands) if name is None else call(name, *operands)


def bounded_product(factors: Iterable[Size]) -> Size:
    """Multiplying sums out takes exponential time, so the terms are counted first."""
    sizes = list(factors)
    limits.DEGREE.check(len(sizes) - 1)
    limits.TERMS.check(math.prod(max(len(terms_of(size)), 1) for size in sizes))
    return product(sizes)
