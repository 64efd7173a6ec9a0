"""`scan`: a loop whose length is a size, and whose body is traced once.

In a graph the body lies between two nodes. The first binds the step's number, so a slice by it is an ordinary view.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from anyshape.dispatch import define_built_in
from anyshape.errors import ArgumentError, DTypeError
from anyshape.ops.definition import PRIMITIVES, Pattern, Primitive
from anyshape.ops.joining import stack
from anyshape.ops.rules import require_equal
from anyshape.ops.views import Slice, StrictReshape
from anyshape.shapes import Size, eq, gt, require, specialise
from anyshape.tensor import Sizes, Tensor
from anyshape.tensor.modes import is_grad_enabled, is_tracing, no_grad

Tensors: TypeAlias = Sequence[Tensor]
Step: TypeAlias = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


class LoopStart(Primitive):
    """Starts a loop's body. It returns the step's number, and the tensors carried into that step."""

    pattern = Pattern.LOOP
    operator = define_built_in("prim::loop_start(SymInt length, Tensor[] initial) -> (SymInt, Tensor[])")


class LoopEnd(Primitive):
    """Ends a loop's body. It returns the final carried tensors, then each of `collected` stacked over the steps."""

    pattern = Pattern.LOOP
    operator = define_built_in("prim::loop_end(Tensor[] carried, Tensor[] collected, bool reverse) -> Tensor[]")


PRIMITIVES.update({kind.operator: kind() for kind in (LoopStart, LoopEnd)})


def scan(step: Step, initial: Tensors, sequences: Tensors, reverse: bool = False) -> tuple[Tensors, Tensors]:
    """Loops over the sequences' first axes. `step(carried, items)` returns what to carry and what to collect."""
    length = length_of([x.sizes for x in sequences])

    def advance(carried: Tensors, number: Size) -> tuple[Tensors, Tensors]:
        position = length - 1 - number if reverse else number
        items = [StrictReshape.operator(Slice.operator(x, 0, position, 1, 1), x.sizes[1:]) for x in sequences]
        onward, collected = step(carried, items)
        _require_unchanged_types(carried, onward)
        return onward, collected

    if is_tracing() and not needs_gradients([*initial, *sequences]):
        step_number, carried = LoopStart.operator(length, initial)
        onward, collected = advance(carried, step_number)
        with no_grad():
            results = LoopEnd.operator(onward, collected, reverse)
        if not needs_gradients([*onward, *collected]):
            return results[: len(initial)], results[len(initial) :]
    # The tape has no loops, so a gradient needs every step recorded.
    carried, steps = initial, []
    for number in range(specialise(length)):
        carried, collected = advance(carried, number)
        steps.append([x.clone() for x in collected])
    return carried, [stack(column) for column in zip(*steps[:: -1 if reverse else 1], strict=True)]


def length_of(shapes: Sequence[Sizes]) -> Size:
    require(all(shapes), "scan cannot run along a tensor that has no axes")
    for shape in shapes:
        require(eq(shape[0], shapes[0][0]), "scan needs sequences of one length, not shapes {}", shapes)
    require(gt(shapes[0][0], 0), "scan needs at least one step, but the sequences are empty")
    return shapes[0][0]


def needs_gradients(tensors: Tensors) -> bool:
    return is_grad_enabled() and any(x.requires_grad for x in tensors)


def _require_unchanged_types(before: Tensors, after: Tensors) -> None:
    message = "a step of scan took {} tensors to carry, and gave {}"
    require(len(before) == len(after), message, len(before), len(after), error=ArgumentError)
    for old, new in zip(before, after, strict=True):
        message = "a step of scan must keep what it carries as it was, but turned {} into {}"
        require(old.dtype is new.dtype, message, old.dtype, new.dtype, error=DTypeError)
        require_equal(old.sizes, new.sizes, message, old.sizes, new.sizes)
