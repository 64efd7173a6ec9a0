"""`x.as_strided(...)` with strides that the code has worked out from `x.stride()`, as sliding windows do.

Graph values have no strides, so these are the ones that eager code would have. Where a trace cannot tell them, the call
runs uncompiled.
"""

from __future__ import annotations

from typing import Any

import torch

from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.graph import Tracer
from anyshape.graph.aliases import NeedsStrides
from anyshape.graph.strides import row_major
from anyshape.introspect.frames import user_line
from anyshape.introspect.observation import RunEagerly
from anyshape.ops.creation import Iota
from anyshape.shapes import Size, all_of, any_of, eq, ge, guard, lt, product, to_user, total
from anyshape.shapes.numbers import size_of_number
from anyshape.tensor import Sizes, Tensor


def strides_of(tracer: Tracer, x: Tensor, dim: int | None = None) -> Any:
    strides = tuple(map(to_user, _layout_of(tracer, x)[1]))
    return strides if dim is None else strides[dim]


def is_contiguous(tracer: Tracer, x: Tensor, memory_format: Any = torch.contiguous_format) -> bool:
    if memory_format is not torch.contiguous_format:
        raise RunEagerly("the code asks for the memory format of a tensor that it computed")
    if sum(size != 1 for size in x.sizes) <= 1 and tracer.layouts.is_dense(tracer.alias_of(x)):
        return True  # Its axes can lie in only one order.
    if not tracer.knows_strides:
        raise NeedsStrides(user_line())
    if (layout := tracer.alias_of(x).eager_layout()) is None:
        raise RunEagerly(f"the strides that {user_line()} reads cannot be told")
    steps = zip(x.sizes, layout[1], row_major(x.sizes), strict=True)
    return guard(
        any_of(eq(product(x.sizes), 0), all_of(*(any_of(eq(n, 1), eq(own, dense)) for n, own, dense in steps)))
    )


def as_strided(tracer: Tracer, x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    """Gathers the elements into a copy, so a later write to either tensor makes the call run uncompiled."""
    storage, offset = tracer.alias_of(x).storage, _layout_of(tracer, x)[0]
    offset = offset if storage_offset is None else _sizes([storage_offset])[0]
    sizes, steps = _sizes(size), _sizes(stride)
    last = offset + total((count - 1) * step for count, step in zip(sizes, steps, strict=False))
    fits = all_of(*(ge(number, 0) for number in (offset, *sizes, *steps)), lt(last, product(storage.value.sizes)))
    if len(sizes) != len(steps) or not guard(fits):
        raise RunEagerly(f"as_strided at {user_line()} reaches beyond its tensor")
    places = Iota.operator(1).reshape(()) + to_user(offset)
    for count, step in zip(sizes, steps, strict=True):
        places = places.unsqueeze(-1) + Iota.operator(count) * to_user(step)
    result = tracer.tensor_of(storage.value).flatten()[places]
    tracer.alias_of(result).storage.may_be_view_of(storage)
    return result


def _layout_of(tracer: Tracer, x: Tensor) -> tuple[Size, Sizes]:
    alias = tracer.alias_of(x)
    if alias.storage.owner or alias.is_detached:
        raise UnsupportedError(
            "compiled code cannot see the strides of an argument, a weight or a detached tensor",
            fix="use unfold(), or a clone()",
        )
    if not tracer.knows_strides:
        raise NeedsStrides(user_line())
    if (layout := alias.eager_layout()) is None:
        raise RunEagerly(f"the strides that {user_line()} reads cannot be told")
    return layout


def _sizes(numbers: Any) -> Sizes:
    sizes = [size_of_number(number.item() if isinstance(number, Tensor) else number) for number in numbers]
    if None in sizes:
        raise ArgumentError("as_strided takes whole numbers")
    return tuple(size for size in sizes if size is not None)
