"""A program's working memory as a formula that a person can read."""

from __future__ import annotations

from collections import defaultdict
from functools import reduce

from anyshape.schedule.memory import MemoryPlan
from anyshape.shapes import Size, is_nonnegative, maximum, substitute, symbols_of, total
from anyshape.shapes.expr import Atom, Extremum, atoms_of, map_factors


def describe_arena(memory: MemoryPlan) -> str:
    """Returns a formula that is exact where no size is 0, apart from alignment and each thread's scratch space."""
    dynamic: dict[int, list[Size]] = defaultdict(list)
    for buffer in memory.dynamic.values():
        dynamic[buffer.slot].append(buffer.bytes)
    slots = [*memory.slot_bytes, *(reduce(maximum, sizes) for sizes in dynamic.values())]
    has_switch = any(_is_switch(atom) for size in slots for atom in atoms_of(size))
    return f"{total(map(_tidied, slots))} bytes" + ", and partial sums for long reductions" * has_switch


def _is_switch(atom: Atom) -> bool:
    """Recognises `min(max(excess, 0), 1)`, which turns on the kernels that split a reduction."""
    if not isinstance(atom, Extremum) or atom.is_max or 1 not in atom.operands:
        return False
    return any(isinstance(inner, Extremum) and inner.is_max and 0 in inner.operands for inner in atom.operands)


def _tidied(size: Size) -> Size:
    return map_factors(size, _tidied_atom)


def _tidied_atom(atom: Atom) -> Size:
    if _is_switch(atom):
        return 0
    if not isinstance(atom, Extremum) or not atom.is_max:
        return atom
    kept: list[Size] = []
    for candidate in _candidates(atom):
        if not any(_covers(other, candidate) for other in kept):
            kept = [*(other for other in kept if not _covers(candidate, other)), candidate]
    return reduce(maximum, kept)


def _candidates(size: Size) -> list[Size]:
    if isinstance(size, Extremum) and size.is_max:
        return [candidate for operand in size.operands for candidate in _candidates(operand)]
    return [_tidied(size)]


def _covers(larger: Size, smaller: Size) -> bool:
    excess = larger - smaller
    return is_nonnegative(substitute(excess, {size: size + 1 for size in symbols_of(excess) if size.low == 0}))
