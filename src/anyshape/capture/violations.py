"""Finds the sizes that a trace fixed or narrowed although they were marked, or seen, to vary."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence

from anyshape.capture.marks import Kind, Mark
from anyshape.capture.shape_policy import ShapePolicy
from anyshape.errors import ConstraintViolationError
from anyshape.shapes import ShapeEnvironment, SizeCheck, Symbol
from anyshape.shapes.conditions import comparisons_of, holds, symbols_in
from anyshape.shapes.expr import Call, atoms_of
from anyshape.shapes.knowledge import Knowledge
from anyshape.shapes.wording import parse_axis, plain

logger = logging.getLogger(__name__)

_LONGEST_SEARCH = 4096


def report_violations(
    state: ShapePolicy,
    environment: ShapeEnvironment,
    marked: Mapping[Symbol, Mark],
    varying: Sequence[Symbol],
    own_checks: int,
) -> None:
    """This call's own tensors have the marks in `marked`. The first `own_checks` come from marks and the policy."""
    fixed = _fixing_checks(environment, varying) if varying else {}
    hard = dict(pair for size, mark in marked.items() for pair in _broken(size, mark, fixed, environment, own_checks))
    if hard:
        raise ConstraintViolationError(
            f"the code breaks {len(hard)} {'mark' if len(hard) == 1 else 'marks'}",
            at=next((check.at for check, _ in hard.values() if check), None),
            because=list(hard),
            fix=f"change the code, or mark instead with {' and '.join(f'`{fix}`' for _, fix in hard.values())}",
        )
    if fixed:
        reasons = "; ".join(f"{symbol} by {_in_words(check)}" for symbol, check in fixed.items())
        level = logging.DEBUG if state.has_warned else logging.WARNING
        logger.log(level, "the code fixes %d of the sizes that have been seen to vary: %s", len(fixed), reasons)
        state.has_warned = True


def _fixing_checks(environment: ShapeEnvironment, symbols: Sequence[Symbol]) -> dict[Symbol, SizeCheck]:
    """Returns the check that leaves each symbol with one value. Here guards count too."""
    knowledge = Knowledge(dict.fromkeys(environment.entry_symbols, 0))
    found: dict[Symbol, SizeCheck] = {}
    order = {size: position for position, size in enumerate(symbols)}
    for check in environment.checks:
        knowledge.replaced.clear()
        knowledge.learn(check.condition)
        changed = sorted(
            (size for size in order.keys() & knowledge.replaced if size not in found), key=order.__getitem__
        )
        found |= {size: check for size in changed if isinstance(knowledge.simplify(size), int)}
    return found


def _broken(
    symbol: Symbol, mark: Mark, fixed: Mapping[Symbol, SizeCheck], environment: ShapeEnvironment, own_checks: int
) -> Iterator[tuple[str, tuple[SizeCheck | None, str]]]:
    """Yields what is wrong, the check that is to blame, and a mark that would hold."""
    low, high, (name, axis) = mark.low or 0, mark.high, parse_axis(symbol) or ("x", 0)
    subject = f"{symbol} is marked {mark.kind.name}" + f" from {low} to {high or 'any size'}" * mark.has_range
    unbounded = f"anyshape.mark_dynamic({name}, {axis})"
    if mark.has_range and not low <= (size := environment.examples[symbol]) <= (size if high is None else high):
        yield f"{subject}, but is {size}", (None, unbounded)
    elif mark.kind is not Kind.static and symbol in fixed and low != high:
        cause = f"{subject}, but is fixed by {_in_words(fixed[symbol])}"
        yield cause, (fixed[symbol], f"anyshape.mark_static({name}, {axis})")
    elif mark.has_range:
        alias = environment.simplify(symbol)
        narrowing = (check for check in environment.checks[own_checks:] if _narrows(check, {symbol, alias}, low, high))
        if check := next(narrowing, None):
            yield f"{subject}, but is narrowed by {_in_words(check)}", (check, unbounded)


def _narrows(check: SizeCheck, aliases: set[object], low: int, high: int | None) -> bool:
    """A check that the range did not prove may still hold throughout it."""
    symbols = symbols_in(check.condition)
    if len(symbols) != 1 or not symbols <= aliases:
        return False
    atoms = (atom for part in comparisons_of(check.condition) for atom in atoms_of(part.difference))
    is_about_floats = any(isinstance(atom, Call) for atom in atoms)
    last = low + _LONGEST_SEARCH if high is None else high
    tried = [*range(low, min(last, low + _LONGEST_SEARCH)), last, *[2**31] * (high is None and not is_about_floats)]
    return not all(holds(check.condition, dict.fromkeys(symbols, size)) for size in tried)


def _in_words(check: SizeCheck) -> str:
    return f"`{plain(check.condition)}`" + (f" at {check.at.short}" if check.at else "")
