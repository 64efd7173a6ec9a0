"""Reductions of elements that are gathered from one row, as in pooling or resizing along the last axis."""

from __future__ import annotations

from dataclasses import replace

from anyshape.kernel import Scalar, build
from anyshape.kernel.loops import Nest, RowKernel, Store, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Branch, Indirect, Load
from anyshape.schedule.choices import Choices
from anyshape.schedule.nests import by_row, count_of, indices_in, reductions_of
from anyshape.schedule.stages import Temporaries
from anyshape.shapes import Expr, Symbol, extent_of, loop_index, stride_of, symbols_of
from anyshape.shapes.expr import factors_of


def resampling_forms(nest: Nest, choices: Choices, temporaries: Temporaries) -> list[RowKernel]:
    """Returns kernels of which the sizes pick one, or none if the nest is not of this kind.

    All rows gather at the same places. So neighbouring rows are copied side by side, and then a term is a plain load.
    """
    reductions = reductions_of(nest)
    if len(nest.loops) < 2 or len(reductions) != 1 or nest.overwrites:
        return []
    (reduction,), (*outer, last) = reductions, nest.loops
    if not any(_place_in_row(load, last, reduction.indices[-1]) is not None for load in loads_of(reduction)):
        return []
    row = loop_index("row", count_of(tuple(outer)))
    in_row = by_row(nest, row, len(outer))
    is_evenly_spaced = all(stride_of(size, row) is not None for size in indices_in(in_row.store))
    places = {load: _place_in_row(load, last, reduction.indices[-1]) for load in loads_of(in_row)}
    gathers = [(load, place) for load, place in places.items() if place is not None]
    if not is_evenly_spaced or len(gathers) != 1 or any(isinstance(x, Branch) for x in scalars_of(nest)):
        return []
    ((load, place),) = gathers
    length = extent_of(place)
    runs = choices.copies_rows(extent_of(row), length, count_of((last, *reduction.indices)))
    if runs == 0 or row in place.symbols:
        return []
    local, step = replace(temporaries.add(load.dtype, 0), is_local=True), loop_index("copied", length)
    copy = Nest((step,), Store(local, step, build.load(load.buffer, load.offset - place + step)))
    from_copy: dict[Scalar, Scalar] = {load: build.load(local, place)}
    nests = copy, Nest(in_row.loops, Rewriter(scalars=from_copy)(in_row.store))
    side_by_side = RowKernel(row, nests, ((local, length),), runs, rows_in_lanes=True)
    every = loop_index("row", count_of(nest.loops))
    one_by_one = RowKernel(every, (by_row(nest, every, len(nest.loops)),), runs=1 - runs)
    return [side_by_side] if runs == 1 else [side_by_side, one_by_one]


def _place_in_row(load: Load, *loops: Symbol) -> Indirect | None:
    """Returns the index along adjacent elements, if it is read from a tensor and alone moves with these loops."""
    found = [x for x in factors_of(load.offset) if isinstance(x, Indirect)] if isinstance(load.offset, Expr) else []
    if len(found) != 1 or not found[0].symbols.issuperset(loops):
        return None
    rest = load.offset - found[0]
    return found[0] if symbols_of(rest).isdisjoint(loops) else None
