"""The strides that a traced tensor would have in eager code. They matter only to whether a reshape copies."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.graph.ir import Node
from anyshape.ops.rules import replaced
from anyshape.ops.strided import Strided
from anyshape.ops.views import Contiguous, Detach, Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.shapes import Size, all_of, any_of, eq, guard, lt, product
from anyshape.tensor import Sizes


def row_major(sizes: Sizes) -> Sizes:
    return tuple(product(sizes[axis + 1 :]) for axis in range(len(sizes)))


def strides_through(views: Sequence[Node], strides: Sizes | None) -> Sizes | None:
    """Returns the strides after a chain of views, or None if they are not known or the last view needs a copy."""
    for view in views:
        source, primitive = view.source, view.primitive
        if isinstance(primitive, Strided):
            strides = view.arg("strides")
        elif strides is None:
            continue
        elif isinstance(primitive, Slice):
            strides = replaced(strides, view.arg("axis"), strides[view.arg("axis")] * view.arg("step"))
        elif isinstance(primitive, Permute):
            strides = tuple(strides[axis] for axis in view.arg("axes"))
        elif isinstance(primitive, Expand):
            strides = _expanded(source.sizes, strides, view.result.sizes)
        elif isinstance(primitive, Contiguous):
            strides = strides if _is_contiguous(source.sizes, strides) else None
        elif isinstance(primitive, Reshape | StrictReshape):
            strides = _reshaped(source.sizes, strides, view.result.sizes)
        elif not isinstance(primitive, Detach):
            strides = None
    return strides


def _expanded(sizes: Sizes, strides: Sizes, wanted: Sizes) -> Sizes:
    added = len(wanted) - len(sizes)
    axes = zip(sizes, strides, wanted[added:], strict=True)
    return (0,) * added + tuple(step if guard(eq(size, new)) else 0 for size, step, new in axes)


def _is_contiguous(sizes: Sizes, strides: Sizes) -> bool:
    axes = zip(sizes, strides, row_major(sizes), strict=True)
    return guard(any_of(all_of(*(any_of(eq(step, dense), eq(n, 1)) for n, step, dense in axes)), eq(product(sizes), 0)))


def _reshaped(sizes: Sizes, strides: Sizes, wanted: Sizes) -> Sizes | None:
    """Axes that step evenly into each other form a run, and no new axis may span two runs."""
    if _is_contiguous(sizes, strides):
        return row_major(wanted)
    runs: list[tuple[Size, Size]] = []  # The count and the step of each, innermost first.
    for size, step in zip(reversed(sizes), reversed(strides), strict=True):
        if guard(eq(size, 1)):
            continue
        if runs and guard(eq(step, product(runs[-1]))):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, step))
    found: list[Size] = []
    covered: Size = 1
    for size in reversed(wanted):
        if runs[1:] and guard(eq(covered, runs[0][0])):
            runs, covered = runs[1:], 1
        found.append(runs[0][1] * covered)
        covered *= size
        if guard(lt(runs[0][0], covered)):
            return None
    return tuple(reversed(found))
