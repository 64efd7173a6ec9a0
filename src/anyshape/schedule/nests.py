"""Reshaping the loops of one nest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from anyshape.kernel import Scalar, build, unflatten
from anyshape.kernel.loops import Nest, RowKernel, Store, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Apply, Reduce, indirect_values, size_of
from anyshape.shapes import Expr, Size, Symbol, extent_of, floor_div, loop_index, mod, product, stride_of
from anyshape.shapes.expr import FloorDiv, factors_of

# Roughly how many instructions each of these functions takes.
COSTLY = dict.fromkeys(("exp", "log", "tanh", "erf", "div", "sqrt"), 16) | dict.fromkeys(
    ("sin", "cos", "asin", "acos", "atan", "atan2", "pow", "expm1", "log1p", "fmod"), 100
)
_MOST_WITHOUT_LANES = 24  # Operations. With more, even a vector that is mostly idle is quicker.


def count_of(loops: tuple[Symbol, ...]) -> Size:
    return product(map(extent_of, loops))


def reductions_of(nest: Nest) -> list[Reduce]:
    """Returns the nest's outermost reductions, which run once for every element that is stored."""
    found: dict[Scalar, None] = {}
    pending = [nest.store.value]
    while pending:
        if (scalar := pending.pop()) not in found:
            found[scalar] = None
            pending += scalar.operands if isinstance(scalar, Apply) else ()
    return [scalar for scalar in found if isinstance(scalar, Reduce)]


def reduces_along_memory(nest: Nest) -> bool:
    """Whether the nest reduces adjacent elements. If not, neighbouring reductions are better run side by side."""
    reductions = [scalar for scalar in scalars_of(nest) if isinstance(scalar, Reduce)]
    if not reductions or not nest.loops:
        return bool(reductions)
    if gathers_slices(nest):
        return False
    offsets = [(reduction.indices[-1], load.offset) for reduction in reductions for load in loads_of(reduction)]
    along = sum(stride_of(offset, index) == 1 for index, offset in offsets)
    across = sum(stride_of(offset, nest.loops[-1]) == 1 for _, offset in offsets)
    return along >= across


def gathers_slices(nest: Nest) -> bool:
    """Whether the terms of a reduction are gathered, and lie along the last loop, as in a sum of embeddings."""
    return bool(nest.loops) and any(
        stride_of(load.offset, nest.loops[-1]) == 1 and reduction.indices[-1] in index.symbols
        for reduction in reductions_of(nest)
        for load in loads_of(reduction)
        for index in indirect_values(load.offset)
    )


def with_last_loop_split(nest: Nest, is_long: Callable[[Size], bool]) -> Nest:
    """A loop over several axes of what it reads becomes two loops, to spare a division and a gather in each lane."""
    for size in indices_in(nest.store) if nest.loops else ():
        for atom in factors_of(size) if isinstance(size, Expr) else ():
            if isinstance(atom, FloorDiv) and atom.operands[0] is (last := nest.loops[-1]):
                length = atom.operands[1]
                if is_long(length) and mod(extent_of(last), length) == 0:
                    outer, inner = loop_index("runs", floor_div(extent_of(last), length)), loop_index("along", length)
                    store = Rewriter({last: outer * length + inner})(nest.store)
                    if all(stride_of(size, inner) is not None for size in indices_in(store)):
                        return replace(nest, loops=(*nest.loops[:-1], outer, inner), store=store)
    return nest


def with_flat_reductions(nest: Nest) -> Nest:
    """A reduction over several axes that are adjacent in memory becomes one long loop."""
    flat: dict[Scalar, Scalar] = {}
    for reduction in reductions_of(nest):
        indices, merged = merge_innermost(reduction, reduction.indices, "run")
        if merged:
            flat[reduction] = build.reduce(reduction.function, indices, Rewriter(merged)(reduction.operands[0]))
    return Nest(nest.loops, Rewriter(scalars=flat)(nest.store), nest.overwrites) if flat else nest


def alone(nest: Nest) -> RowKernel:
    split = len(nest.loops) - _mergeable(nest.store, nest.loops)
    row = loop_index("row", count_of(nest.loops[:split]))
    return RowKernel(row, (by_row(nest, row, split),), shares_rows=bool(nest.loops))


def is_cheap(body: Store | Scalar) -> bool:
    """Whether a few elements are quicker one by one than in a vector that is mostly idle."""
    scalars = list(scalars_of(body))
    return len(scalars) <= _MOST_WITHOUT_LANES and not any(
        isinstance(x, Reduce) or (isinstance(x, Apply) and x.function in COSTLY.keys() - {"div"}) for x in scalars
    )


def without_lanes(nest: Nest) -> RowKernel | None:
    """Returns the form of `alone(nest)` for very short rows, if the nest has rows and is cheap enough to need one."""
    split = len(nest.loops) - _mergeable(nest.store, nest.loops) - 1
    if split < 0 or not is_cheap(nest.store):
        return None
    row = loop_index("row", count_of(nest.loops[:split]))
    return RowKernel(row, (by_row(nest, row, split),), shares_rows=True)


def stores_pairs(nest: Nest) -> bool:
    """Whether the last two loops fill adjacent pairs, such as complex numbers, so that vectors can be interleaved."""
    store, loops = nest.store, nest.loops[-2:]
    is_plain = len(loops) == 2 and loops[1].extent == 2 and not store.function
    return is_plain and [stride_of(store.offset, loop) for loop in loops] == [2, 1]


def in_pairs(nest: Nest) -> RowKernel:
    """Returns the form of `alone(nest)` that keeps a last loop over a pair, and merges those before it."""
    whole = alone(replace(nest, loops=nest.loops[:-1]))
    return replace(whole, nests=(replace(whole.nests[0], loops=(*whole.nests[0].loops, nest.loops[-1])),))


def within_rows(nest: Nest, row: Symbol, in_groups: bool) -> Nest | None:
    """Returns the part of a nest in one row, if the rows are its first loops, or take the last of those in groups."""
    for split in range(len(nest.loops) + 1):
        if count_of(nest.loops[:split]) == row.extent:
            return by_row(nest, row, split)
    for split, loop in enumerate(nest.loops[:-1] if in_groups else ()):
        before = count_of(nest.loops[:split])
        groups = floor_div(extent_of(row), before) if before != 0 else 0
        is_known = isinstance(groups, int) and isinstance(loop.extent, int) and groups * before == row.extent
        if is_known and groups != 0 and mod(extent_of(loop), groups) == 0:
            group, member = (
                loop_index("group", groups),
                loop_index("member", size := floor_div(extent_of(loop), groups)),
            )
            loops = (*nest.loops[:split], group, member, *nest.loops[split + 1 :])
            return by_row(Nest(loops, Rewriter({loop: group * size + member})(nest.store)), row, split + 1)
    return None


def by_row(nest: Nest, row: Symbol, split: int) -> Nest:
    """The first `split` loops become `row`; the rest are merged where they can be."""
    outer, (inner, merged) = nest.loops[:split], merge_innermost(nest.store, nest.loops[split:])
    indices = dict(zip(outer, unflatten(row, [extent_of(loop) for loop in outer]), strict=True))
    return Nest(inner, Rewriter(indices | merged)(nest.store))


def merge_innermost(
    body: Store | Scalar, loops: tuple[Symbol, ...], name: str = "flat"
) -> tuple[tuple[Symbol, ...], dict[Symbol, Size]]:
    """Returns fewer loops with a longer last one, and the old indices in terms of them."""
    count = _mergeable(body, loops)
    if count < 2:
        return loops, {}
    merged = loop_index(name, count_of(loops[-count:]))
    return (*loops[:-count], merged), {**dict.fromkeys(loops[-count:], 0), loops[-1]: merged}


def indices_in(body: Store | Scalar) -> list[Size]:
    """Returns every offset, and every index that is used as a value."""
    sizes = [size for size in map(size_of, scalars_of(body)) if size is not None]
    return [body.offset, *sizes] if isinstance(body, Store) else sizes


def _mergeable(body: Store | Scalar, loops: tuple[Symbol, ...]) -> int:
    """Returns how many of the last loops walk every buffer as one loop would."""
    sizes = indices_in(body) if len(loops) > 1 else []
    for count, (outer, inner) in enumerate(zip(loops[-2::-1], loops[::-1], strict=False), start=1):
        for size in sizes:
            step = stride_of(size, inner)
            if step is None or stride_of(size, outer) != step * extent_of(inner):
                return count
    return len(loops)
