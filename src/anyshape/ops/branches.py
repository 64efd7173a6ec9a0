"""`cond`: a choice between two bodies, each traced once, of which a call runs one.

Each body is a loop of one step or none, so the one not taken collects nothing. The result concatenates the two.
"""

from __future__ import annotations

from collections.abc import Callable

from anyshape.dispatch import define_built_in
from anyshape.errors import ArgumentError, DTypeError, UnsupportedError
from anyshape.ops.creation import filled
from anyshape.ops.definition import PRIMITIVES
from anyshape.ops.joining import cat
from anyshape.ops.loops import LoopEnd, LoopStart, Tensors, needs_gradients
from anyshape.ops.reading import read_size
from anyshape.shapes import Size, eq, known, maximum, require
from anyshape.tensor import DType, Tensor
from anyshape.tensor.modes import no_grad


class BranchStart(LoopStart):
    """A loop of one step or none. So no value may escape its body, and its checks run only when it is entered."""

    operator = define_built_in("prim::branch_start(SymInt length, Tensor[] initial) -> (SymInt, Tensor[])")


PRIMITIVES[BranchStart.operator] = BranchStart()


def cond(taken: Size, if_true: Callable[[], Tensors], if_false: Callable[[], Tensors]) -> list[Tensor]:
    """Traces both branches, and returns the results of the one taken. `taken` is 1 or 0."""
    first, second = _collected(taken, if_true), _collected(1 - taken, if_false)
    message = "the branches of cond must return as many tensors, not {} and {}"
    require(len(first) == len(second), message, len(first), len(second), error=ArgumentError)
    return [_either(taken, one, other) for one, other in zip(first, second, strict=True)]


def _collected(steps: Size, body: Callable[[], Tensors]) -> Tensors:
    BranchStart.operator(steps, [])
    results = body()
    if needs_gradients(results):
        raise UnsupportedError("gradients through cond are not supported", fix="choose with where()")
    with no_grad():
        return LoopEnd.operator([], results, False)


def _either(taken: Size, one: Tensor, other: Tensor) -> Tensor:
    message = "the branches of cond must return tensors of one {}, not {} and {}"
    require(one.dtype is other.dtype, message, "dtype", one.dtype, other.dtype, error=DTypeError)
    require(one.ndim == other.ndim, message, "rank", one.ndim - 1, other.ndim - 1)
    pairs = list(zip(one.sizes[1:], other.sizes[1:], strict=True))
    if all(known(eq(*pair)) for pair in pairs):
        return cat([one, other]).reshape(one.sizes[1:])
    sizes = [
        a if known(eq(a, b)) else read_size(filled((), b + taken * (a - b), DType.int64), "size", maximum(a, b))
        for a, b in pairs
    ]
    return cat([one.flatten(), other.flatten()]).reshape(sizes)
