"""NumPy's functions that describe, convert, rearrange, join and split arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.frontends.numpy.operands import as_dtype, as_tensor, listed, promoted, result_type, size_of
from anyshape.frontends.numpy.table import UFUNCS, offer, offers
from anyshape.ops.creation import Iota
from anyshape.ops.einsum import diagonal
from anyshape.ops.joining import cat, stack
from anyshape.ops.rules import axes_of, axis_of
from anyshape.ops.views import Slice
from anyshape.shapes import any_of, eq, floor_div, ge, mod, require, to_user
from anyshape.shapes.numbers import extremum
from anyshape.tensor import Tensor


def _at_least(rank: int, value: Any) -> Tensor:
    x = as_tensor(value)
    return x if x.ndim >= rank else x.view([*[1] * (rank - x.ndim), *x.sizes])


def _tensors(arrays: Any) -> list[Tensor]:
    return promoted(*map(as_tensor, arrays))


def _as_matrix(x: Tensor) -> Tensor:
    return x.expand(*x.sizes, *x.sizes) if x.ndim == 1 else x


offer(
    {
        "shape": lambda x: x.shape,
        "ndim": lambda x: x.ndim,
        "size": lambda x, axis=None: x.numel() if axis is None else x.shape[axis],
        "result_type": result_type,
        "copy": lambda x: x.clone(),
        "ravel": lambda x: x.flatten().contiguous(),
        "flatten": lambda x: x.flatten().clone(),
        "astype": lambda x, dtype, *, copy=True: as_dtype(x, dtype).to(copy=copy),
        "swapaxes": lambda x, axis1, axis2: x.transpose(axis1, axis2),
        "moveaxis": lambda x, source, destination: x.movedim(listed(source), listed(destination)),
        "matrix_transpose": lambda x: x.mT,
        "broadcast_to": lambda x, shape: x.expand(listed(shape)),
        "atleast_1d": lambda x: _at_least(1, x),
        "atleast_2d": lambda x: _at_least(2, x),
        "tril": lambda x, k=0: _as_matrix(x).tril(k),
        "triu": lambda x, k=0: _as_matrix(x).triu(k),
        "diagonal": lambda x, offset=0, axis1=0, axis2=1: diagonal(x, offset, axis1, axis2),
        "stack": lambda arrays, axis=0: stack(_tensors(arrays), axis),
        "append": lambda arr, values, axis=None: _concatenate([arr, values], axis),
        "vstack": lambda arrays: _concatenate([_at_least(2, x) for x in arrays]),
        "column_stack": lambda arrays: _concatenate(
            [x if x.ndim > 1 else x.flatten()[:, None] for x in _tensors(arrays)], 1
        ),
    }
)


@offers("reshape")
def _reshape(x: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    return x.reshape(*sizes) if shape is None else x.reshape(shape)


@offers("transpose")
def _transpose(x: Tensor, *order: Any, axes: Any = None) -> Tensor:
    order = order if axes is None else (axes,)
    return x.T if not order or order[0] is None else x.permute(*order)


@offers("expand_dims")
def _expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    axes = listed(axis)
    for position in axes_of(axes, x.ndim + len(axes)) if axes else ():
        x = x.unsqueeze(position)
    return x


@offers("squeeze")
def _squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    for one in () if axis is None else listed(axis):
        require(eq(x.sizes[axis_of(one, x.ndim)], 1), "cannot squeeze axis {} of shape {}", one, x.sizes)
    return x.squeeze(axis)


@offers("flip")
def flip(x: Tensor, axis: Any = None) -> Tensor:
    """Returns a view, unlike PyTorch's `flip`."""
    for one in range(x.ndim) if axis is None else [axis_of(one, x.ndim) for one in listed(axis)]:
        x = Slice.operator(x, one, x.sizes[one] - 1, x.sizes[one], -1)
    return x


@offers("roll")
def _roll(x: Tensor, shift: Any, axis: Any = None) -> Tensor:
    shifts, axes = listed(shift), [] if axis is None else listed(axis)
    return x.roll(shifts * len(axes) if len(shifts) == 1 and axes else shifts, axes)


@offers("diag")
def _diag(x: Tensor, k: int = 0) -> Tensor:
    require(x.ndim in (1, 2), "diag needs one axis or two, not shape {}", x.sizes)
    if x.ndim == 2:
        return diagonal(x, k)
    return _as_matrix(x.pad([max(k, 0), max(-k, 0)])).tril(k).triu(k)


@offers("concatenate")
def _concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    tensors = _tensors(arrays)
    return cat([x.flatten() for x in tensors]) if axis is None else cat(tensors, axis)


@offers("hstack")
def _side_by_side(arrays: Any) -> Tensor:
    tensors = [_at_least(1, x) for x in arrays]
    return _concatenate(tensors, min(1, tensors[0].ndim - 1))


@offers("array_split")
def _split_unevenly(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if isinstance(indices_or_sections, Tensor):
        indices_or_sections = indices_or_sections.tolist()
    if isinstance(indices_or_sections, tuple | list | np.ndarray):
        return [x.slice(axis, start, stop) for start, stop in pairwise([0, *indices_or_sections, None])]
    count, size = int(indices_or_sections), x.sizes[axis_of(axis, x.ndim)]
    require(count > 0, "cannot split an array into {} sections", count)
    return list(x.split_with_sizes([floor_div(size + count - 1 - piece, count) for piece in range(count)], axis))


@offers("split")
def _split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if not isinstance(indices_or_sections, tuple | list | np.ndarray | Tensor):
        count, size = int(indices_or_sections), x.sizes[axis_of(axis, x.ndim)]
        require(count > 0 and eq(mod(size, count), 0), "cannot split a size of {} into {} equal sections", size, count)
        return list(x.split_with_sizes([floor_div(size, count)] * count, axis))
    return _split_unevenly(x, indices_or_sections, axis)


@offers("tile")
def _tile(x: Tensor, reps: Any) -> Tensor:
    return x.repeat([*[1] * (x.ndim - len(listed(reps))), *listed(reps)])


@offers("repeat")
def _repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    is_array = isinstance(repeats, Tensor | np.ndarray | list | tuple)
    return as_tensor(x).repeat_interleave(as_tensor(repeats).long() if is_array else repeats, axis)


def _folded(position: Tensor, period: Any, turn: Any) -> Tensor:
    within = position % extremum(True, period, 1)
    return within.minimum(-within + turn)


# Where each element of a padded axis comes from, given its position and the old length.
_SOURCES: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "edge": lambda position, length: position.clamp(0, length - 1),
    "wrap": lambda position, length: position % extremum(True, length, 1),
    "reflect": lambda position, length: _folded(position, 2 * length - 2, 2 * length - 2),
    "symmetric": lambda position, length: _folded(position, 2 * length, 2 * length - 1),
}


@offers("pad")
def _pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    if mode not in ("constant", *_SOURCES) or not np.isscalar(constant_values):
        raise UnsupportedError(f"the operator numpy.pad is supported only with one value, or as {', '.join(_SOURCES)}")
    rows = listed(pad_width)
    rows = [listed(row) for row in rows] if isinstance(rows[0], tuple | list | np.ndarray) else [rows]
    require(len(rows) in (1, x.ndim) and all(len(row) in (1, 2) for row in rows), "cannot pad by {}", pad_width)
    amounts = [row[side] for row in reversed(rows * x.ndim if len(rows) == 1 else rows) for side in (0, -1)]
    for amount in amounts:
        require(ge(size_of(amount), 0), "cannot pad by a negative amount")
    if mode == "constant":
        return x.pad(amounts, value=constant_values)
    for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=True):
        length, added = x.sizes[axis], size_of(before) + size_of(after)
        require(any_of(ge(length, 1), eq(added, 0)), "cannot extend an empty axis", error=ArgumentError)
        x = x.index_select(axis, _SOURCES[mode](Iota.operator(length + added) - before, to_user(length)))
    return x


@offers("lib.stride_tricks.sliding_window_view")
def _windows(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    axes = range(x.ndim) if axis is None else [axis_of(one, x.ndim) for one in listed(axis)]
    sizes = listed(window_shape)
    require(len(axes) == len(sizes), "cannot slide a window of shape {} along {} axes", sizes, len(axes))
    for one, size in zip(axes, sizes, strict=True):
        x = x.unfold(one, size, 1)
    return x


@offers("diff")
def _diff(x: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    require(n >= 0, "the order of a difference cannot be negative, but is {}", n)
    parts, edge = [as_tensor(part) for part in (prepend, x, append) if part is not None], list(x.sizes)
    if n and parts[1:]:
        edge[axis_of(axis, x.ndim)] = 1
        x = _concatenate([part if part.ndim else part.expand(edge) for part in parts], axis)
    for _ in range(n):
        x = UFUNCS[np.not_equal if x.dtype.numpy.kind == "b" else np.subtract](x.slice(axis, 1), x.slice(axis, 0, -1))
    return x
