"""What primitives take on trust from the composites that call them. A file is not trusted, so its reader checks.

Without these, a graph could make generated code read or write outside its buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anyshape.archive import limits
from anyshape.archive.fields import too_new
from anyshape.dispatch import Schema
from anyshape.errors import OutOfRangeError
from anyshape.graph import Tracer
from anyshape.ops import BUILT_IN_PRIMITIVES
from anyshape.ops.fourier import frequencies_of
from anyshape.ops.quantization import ROTATED_MULTIPLE
from anyshape.ops.rules import broadcast, replaced
from anyshape.ops.sequential import UFUNCS
from anyshape.shapes import (
    Condition,
    Size,
    all_of,
    any_of,
    eq,
    ge,
    gt,
    known,
    le,
    lt,
    maximum,
    minimum,
    mod,
    ne,
    product,
    require,
    specialise,
    symbols_of,
    total,
)
from anyshape.tensor import DType, Sizes, Tensor

Needs = Iterator[Condition]
Rule = Callable[..., Needs]

# Text is either only shown in messages (None), or one of a few choices. No other reaches an operator.
_TEXT = {
    ("prim::check_all", "message"): None,
    ("prim::check_index", "target"): None,
    ("prim::read_numbers", "name"): None,
    ("prim::running", "function"): UFUNCS,
    ("prim::scatter", "function"): UFUNCS,
}
# Panels belong to one processor, and strides to one call's memory. A file has no seed.
_NEVER_STORED = (
    "prim::pack_panels",
    "prim::matmul_panels",
    "prim::convolve_panels",
    "prim::convolve_transformed",
    "prim::pack_integers",
    "prim::integer_matmul",
    "prim::integer_convolution",
    "prim::convolve_directly",
    "prim::correlate",
    "prim::weight_gradient",
    "prim::ragged_attention",
    "prim::written_out_attention",
    "prim::ragged_written_out_attention",
    "prim::dropped_attention",
    "prim::attention_gradients",
    "prim::strided",
    "prim::random_bits",
)
# Any other operator could run Python.
STORED = frozenset(one for one in BUILT_IN_PRIMITIVES if one.operator.full_name not in _NEVER_STORED)
RULES: dict[str, Rule] = {}


def require_known_text(schema: Schema, arguments: Sequence[Any]) -> None:
    for argument, value in zip(schema.arguments, arguments, strict=True):
        if argument.type.base in ("str", "Device", "Layout", "MemoryFormat") and value is not None:
            choices = _TEXT.get((schema.full_name, argument.name), ())
            if choices is not None and value not in choices:
                raise too_new(f"the argument `{argument.name}` of {schema.full_name} is {value!r}")


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((f"prim::{name}" for name in names), rule))
        return rule

    return register


def _has_axes(x: Tensor, *axes: int) -> bool:
    return all(0 <= axis < len(x.sizes) for axis in axes) and len(set(axes)) == len(axes)


def _same_sizes(left: Sizes, right: Sizes) -> Condition:
    return len(left) == len(right) and all_of(*map(eq, left, right))


def _computes_in_place(*tensors: Tensor | None) -> bool:
    """Matmul and attention convert nothing."""
    return {x.dtype for x in tensors if x is not None} in ({DType.float32}, {DType.float64})


def _stays_inside(size: Size, start: Size, counts: Sizes, steps: Sizes) -> Condition:
    """Whether `start + sum(index * step)` lies below the size, for all indices below their counts."""
    reaches = [(count - 1) * step for count, step in zip(counts, steps, strict=True)]
    forwards = [reach for reach, step in zip(reaches, steps, strict=True) if known(ge(step, 0))]
    others = [reach for reach, step in zip(reaches, steps, strict=True) if not known(ge(step, 0))]
    lowest = start + total(minimum(reach, 0) for reach in others)
    highest = start + total([*forwards, *(maximum(reach, 0) for reach in others)])
    return any_of(all_of(ge(lowest, 0), lt(highest, size)), *(eq(count, 0) for count in counts))


@_rule("stride")
def _stride(_: Tracer, x: Tensor, axis: int, start: Size, length: Size, step: Size) -> Needs:
    yield _has_axes(x, axis)
    yield ne(step, 0)
    yield _stays_inside(x.sizes[axis], start, (length,), (step,))


@_rule("windows")
def _windows(_: Tracer, x: Tensor, axis: int, count: Size, size: Size, step: Size, dilation: int) -> Needs:
    yield _has_axes(x, axis)
    yield _stays_inside(x.sizes[axis], 0, (count, size), (step, dilation))


@_rule("regroup")
def _regroup(_: Tracer, x: Tensor, sizes: Sizes) -> Needs:
    yield eq(product(sizes), product(x.sizes))


@_rule("overlay")
def _overlay(_: Tracer, base: Tensor, patch: Tensor, axis: int, start: Size, step: Size) -> Needs:
    yield _has_axes(base, axis) and base.dtype is patch.dtype
    yield ne(step, 0)
    yield _same_sizes(replaced(base.sizes, axis, 0), replaced(patch.sizes, axis, 0))
    yield _stays_inside(base.sizes[axis], start, (patch.sizes[axis],), (step,))


@_rule("cat")
def _concatenate(_: Tracer, pieces: Sequence[Tensor], axis: int) -> Needs:
    yield len({piece.dtype for piece in pieces}) == 1 and _has_axes(pieces[0], axis)


@_rule("frame")
def _frame(_: Tracer, x: Tensor, before: Sizes, sizes: Sizes, fill: Any) -> Needs:
    yield 0 < len(before) == len(sizes) <= len(x.sizes)


@_rule("overlap_add")
def _overlap_add(_: Tracer, x: Tensor, axis: int, length: Size, step: Size, dilation: int) -> Needs:
    yield _has_axes(x, axis, axis + 1) and dilation > 0
    yield gt(step, 0)
    yield _stays_inside(length, 0, x.sizes[axis : axis + 2], (step, dilation))


@_rule("sum", "prod", "max", "min", "softmax", "log_softmax", "standardise")
def _over_axes(_: Tracer, x: Tensor, axes: Sequence[int], *options: Any) -> Needs:
    yield _has_axes(x, *axes)


@_rule("peak")
def _peak(_: Tracer, x: Tensor, places: Tensor, axes: Sequence[int]) -> Needs:
    yield _has_axes(x, *axes)


@_rule("running")
def _running(_: Tracer, x: Tensor, axis: int, function: str) -> Needs:
    yield _has_axes(x, axis)


@_rule("order")
def _order(_: Tracer, x: Tensor, axis: int, descending: bool, count: Size) -> Needs:
    yield _has_axes(x, axis)
    yield le(count, x.sizes[axis])


@_rule("dft")
def _dft(_: Tracer, real: Tensor, imag: Tensor, inverse: bool, axis: int = -1) -> Needs:
    yield _computes_in_place(real, imag) and -real.ndim <= axis < 0
    yield all_of(_same_sizes(real.sizes, imag.sizes), gt(real.sizes[axis], 0))


@_rule("real_dft")
def _real_dft(tracer: Tracer, x: Tensor) -> Needs:
    yield from _dft(tracer, x, x, False)


@_rule("inverse_real_dft")
def _inverse_real_dft(tracer: Tracer, real: Tensor, imag: Tensor, length: Size) -> Needs:
    yield from _dft(tracer, real, imag, True)
    yield all_of(gt(length, 0), eq(real.sizes[-1], frequencies_of(length)))


@_rule("true_positions")
def _true_positions(_: Tracer, mask: Tensor, count: Size) -> Needs:
    yield mask.dtype is DType.bool and len(mask.sizes) == 1


@_rule("take")
def _take(_: Tracer, x: Tensor, indices: Sequence[Tensor]) -> Needs:
    """Indices are clamped, which needs an element to clamp them to."""
    yield 0 < len(indices) <= len(x.sizes) and not any(index.dtype.is_floating_point for index in indices)
    is_idle = any_of(*(eq(size, 0) for index in indices for size in index.sizes))
    has_elements = all_of(*(gt(size, 0) for size in x.sizes[: len(indices)]))
    require(any_of(has_elements, is_idle), "cannot index an empty axis of shape {}", x.sizes, error=OutOfRangeError)


@_rule("scatter")
def _scatter(tracer: Tracer, base: Tensor, indices: Sequence[Tensor], values: Tensor, function: str | None) -> Needs:
    yield from _take(tracer, base, indices)
    yield base.dtype is values.dtype
    yield _same_sizes(values.sizes, broadcast(*(index.sizes for index in indices)) + base.sizes[len(indices) :])


@_rule("matmul")
def _matmul(_: Tracer, left: Tensor, right: Tensor) -> Needs:
    yield min(len(left.sizes), len(right.sizes)) >= 2 and _computes_in_place(left, right)


@_rule("rotate")
def _rotate(_: Tracer, x: Tensor) -> Needs:
    yield x.dtype is DType.float32 and x.ndim > 0 and _can_rotate(x.sizes[-1])


def _can_rotate(length: Size) -> bool:
    return isinstance(length, int) and length > 0 and length % ROTATED_MULTIPLE == 0


@_rule("dequantize")
def _dequantize(_: Tracer, values: Tensor, scales: Tensor, equalizer: Tensor | None) -> Needs:
    yield values.dtype in (DType.int16, DType.int8, DType.uint8) and values.ndim > 1 and not symbols_of(*values.sizes)
    yield scales.dtype is DType.float32 and scales.sizes == values.sizes[:1]
    if equalizer is not None or values.dtype is DType.uint8:
        length = values.sizes[1] * (2 if values.dtype is DType.uint8 else 1)
        yield equalizer is not None and equalizer.dtype is DType.float32 and equalizer.sizes == (length,)
        yield values.ndim == 2 and _can_rotate(length)


@_rule("attention")
def _attention(_: Tracer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any) -> Needs:
    yield _computes_in_place(query, key, value, bias)


@_rule("convolution")
def _convolution(_: Tracer, x: Tensor, weight: Tensor, groups: Size, *geometry: Any) -> Needs:
    yield len(x.sizes) == len(weight.sizes) > 2 and all(len(part) == len(x.sizes) - 2 for part in geometry)
    yield x.dtype is weight.dtype and x.dtype.arithmetic is x.dtype and min(*geometry[0], *geometry[1]) > 0
    yield gt(groups, 0)
    yield eq(weight.sizes[1] * groups, x.sizes[1])
    yield eq(mod(weight.sizes[0], groups), 0)
    yield all_of(*(gt(size, 0) for size in weight.sizes[2:]))


@_rule("read_numbers")
def _read_numbers(_: Tracer, x: Tensor, name: str, most: Size | None) -> Needs:
    yield x.dtype is DType.int64 or (x.dtype is DType.float64 and most is None)
    yield len(x.sizes) == 1 and isinstance(x.sizes[0], int)
    limits.CHECKS.check(specialise(x.sizes[0]))


@_rule("loop_start")
def _loop_start(tracer: Tracer, length: Size, initial: Sequence[Tensor]) -> Needs:
    limits.NESTING.check(len(tracer.loops))
    yield gt(length, 0)


@_rule("branch_start")
def _branch_start(tracer: Tracer, length: Size, initial: Sequence[Tensor]) -> Needs:
    limits.NESTING.check(len(tracer.loops))
    yield not initial
    yield all_of(ge(length, 0), le(length, 1))


@_rule("loop_end")
def _loop_end(tracer: Tracer, carried: Sequence[Tensor], collected: Sequence[Tensor], reverse: bool) -> Needs:
    yield tracer.loop is not None and len(tracer.loop.results) == len(carried)
    for before, after in zip(tracer.loops[-1].results, carried, strict=True):
        yield before.dtype is after.dtype and _same_sizes(before.sizes, after.sizes)
