"""The text of a Triton function. Every value is a scalar or a tile of two axes, along which it may or may not vary."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import NamedTuple

ROWS, COLUMNS = 1, 2  # The axes of a tile, as bits.
INDEX = "INDEX"  # Stands for the type of indices, which is chosen when the text is compiled.


class Term(NamedTuple):
    text: str
    span: int = 0  # The axes along which it varies.
    depth: int = 0  # The nesting depth of the block that defines it.

    def __str__(self) -> str:
        return self.text


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Term] = field(default_factory=dict)


class Writer:
    def __init__(self) -> None:
        self._blocks = [_Block()]
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._blocks[0].lines

    def let(self, template: str, *operands: Term, span: int | None = None) -> Term:
        """Defines a value that is safe to compute anywhere: once, in the outermost block that has its operands."""
        return self._define(max((operand.depth for operand in operands), default=0), template, operands, span)

    def let_here(self, template: str, *operands: Term, span: int | None = None) -> Term:
        """Defines a value that must stay in the open block, such as a load."""
        return self._define(len(self._blocks) - 1, template, operands, span)

    def variable(self, initial: Term) -> Term:
        """Defines a variable. Read it through `read`, since what is computed from it is stale after an `assign`."""
        variable = Term(f"v{next(self._numbers)}", initial.span, len(self._blocks) - 1)
        self.assign(variable, initial)
        return variable

    def assign(self, variable: Term, value: Term) -> None:
        self.do(f"{variable} = {value}")

    def read(self, variable: Term) -> Term:
        return self.variable(variable)

    def do(self, statement: str) -> None:
        self._blocks[-1].lines.append(statement)

    def remember(self, key: Hashable, value: Term) -> None:
        """Remembers a value until the open block ends."""
        self._blocks[-1].known[key] = value

    def recall(self, key: Hashable) -> Term | None:
        return next((block.known[key] for block in self._blocks if key in block.known), None)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._blocks.append(_Block())
        yield
        body = self._blocks.pop().lines or ["pass"]
        self._blocks[-1].lines += [f"{header}:", *(f"    {line}" for line in body)]

    @contextmanager
    def loop(self, start: Term | int, stop: Term | int, step: Term | int) -> Iterator[Term]:
        counter = f"k{next(self._numbers)}"
        with self.block(f"for {counter} in range({start}, {stop}, {step})"):
            yield self.let_here(f"tl.cast({counter}, {INDEX})")

    def _define(self, depth: int, template: str, operands: tuple[Term, ...], span: int | None) -> Term:
        text = template.format(*operands)
        if (found := self.recall(text)) is None:
            span = reduce(or_, (operand.span for operand in operands), 0) if span is None else span
            found = self._blocks[depth].known[text] = Term(f"v{next(self._numbers)}", span, depth)
            self._blocks[depth].lines.append(f"{found} = {text}")
        return found
