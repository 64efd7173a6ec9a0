"""NumPy's functions that sort, search, count and accumulate, and those whose sizes depend on the data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.frontends.numpy.indexing import take
from anyshape.frontends.numpy.operands import accumulated, as_dtype, as_floats, as_tensor, listed, promoted, size_of
from anyshape.frontends.numpy.table import METHODS, UFUNC_METHODS, Function, offer, offers
from anyshape.ops.counting import distinct
from anyshape.ops.creation import Iota
from anyshape.ops.indexing import true_coordinates
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import axes_of, axis_of
from anyshape.ops.searching import bisect
from anyshape.shapes import floor_div, maximum, product, require
from anyshape.tensor import DType, Tensor


def _along(value: Any, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(value)
    return (x.flatten(), 0) if axis is None or not x.ndim else (x, axis_of(axis, x.ndim))


@offers("nonzero")
def nonzero(a: Any) -> tuple[Tensor, ...]:
    x = as_tensor(a)
    require(x.ndim > 0, "nonzero needs an array with at least one axis", error=ArgumentError)
    return tuple(true_coordinates(x.bool()))


@offers("argsort")
def _argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    x, axis = _along(a, axis)
    return x.argsort(axis)


def _sorted(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    x, axis = _along(a, axis)
    return x.sort(axis).values


def _sort_in_place(x: Tensor, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
    x.copy_(_sorted(x, axis))


@offers("searchsorted")
def _search(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    table, values = promoted(as_tensor(a) if sorter is None else take(a, sorter), as_tensor(v))
    require(table.ndim == 1, "searchsorted needs a vector, not shape {}", table.sizes, error=ArgumentError)
    require(side in ("left", "right"), "the side must be 'left' or 'right', not {!r}", side, error=ArgumentError)

    def is_before(one: Tensor, other: Tensor) -> Tensor:
        return (one < other) | (other.isnan() & ~one.isnan())

    return bisect(table, values, is_before if side == "left" else lambda entry, value: ~is_before(value, entry))


@offers("unique")
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    x = keys = as_tensor(ar)
    if axis is None and x.dtype.is_floating_point:  # NumPy takes every NaN for one value, and puts it last.
        keys = _search(_sorted(x, None), x)
    values, inverse, counts, firsts = distinct(keys, axis, sorts=True)
    values = values if keys is x else take(x, firsts)
    extras = [firsts] * return_index + [inverse] * return_inverse + [counts] * return_counts
    return (values, *extras) if extras else values


@offers("bincount")
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Tensor:
    index = as_tensor(x)
    index = index.long() if index.dtype is DType.bool else index
    return index.bincount(None if weights is None else as_dtype(weights, np.float64), size_of(minlength))


@offers("isin")
def _is_in(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, members = promoted(as_tensor(element), as_tensor(test_elements))
    return x.long().isin(members.long(), invert=invert) if x.dtype is DType.bool else x.isin(members, invert=invert)


@offers("delete")
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    x, axis = _along(arr, axis)
    keeps = x.new_ones([x.sizes[axis]], dtype=DType.bool)
    keeps[obj if isinstance(obj, slice) else as_tensor(obj)] = False
    return take(x, nonzero(keeps)[0], axis)


def _running(name: str, default_axis: int | None = None) -> Function:
    def accumulate(a: Any, axis: int | None = default_axis, dtype: Any = None) -> Tensor:
        x, axis = _along(a, axis)
        return accumulated(name, x, dtype, lambda x: getattr(x, name)(axis))

    return accumulate


def _lines(a: Any, axis: Any) -> tuple[Tensor, tuple[int, ...]]:
    """Merges the axes that are reduced into one, and moves it last."""
    x = as_floats(a)
    axes = axes_of(None if axis is None else listed(axis), x.ndim)
    kept = [one for one in range(x.ndim) if one not in axes]
    sizes = [*(x.sizes[one] for one in kept), product(x.sizes[one] for one in axes)]
    return x.permute([*kept, *axes]).reshape(sizes), axes


def _with_axes(x: Tensor, axes: tuple[int, ...], first: int = 0) -> Tensor:
    for axis in axes:
        x = x.unsqueeze(first + axis)
    return x


@offers("median")
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    x, axes = _lines(a, axis)
    length = x.sizes[-1]
    middle = _sorted(x).slice(-1, floor_div(maximum(length - 1, 0), 2), floor_div(length, 2) + 1).mean(-1)
    return _with_axes(where(x.isnan().any(-1), math.nan, middle), axes if keepdims else ())


@offers("quantile")
def _quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    if method != "linear":
        raise UnsupportedError(f"the operator numpy.quantile is not supported with method={method!r}")
    (x, axes), shares = _lines(a, axis), as_dtype(q, np.float64)
    found = convert(convert(x, DType.float64).quantile(shares, -1), promoted(x, q)[0].dtype)
    return _with_axes(found, axes if keepdims else (), shares.ndim)


@offers("percentile")
def _percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    shares = q / 100 if isinstance(q, int | float) else as_floats(q) / 100
    return _quantile(a, shares, axis, method=method, keepdims=keepdims)


@offers("compress")
def _compress(condition: Any, a: Any, axis: int | None = None) -> Tensor:
    return take(a, nonzero(condition)[0], axis)


offer(
    {
        "sort": _sorted,
        "flatnonzero": lambda a: nonzero(as_tensor(a).flatten())[0],
        "argwhere": lambda a: as_tensor(a).nonzero(),
        "cumsum": _running("cumsum"),
        "cumprod": _running("cumprod"),
    }
)
METHODS["sort"] = _sort_in_place
METHODS["compress"] = lambda x, condition, axis=None: _compress(condition, x, axis)


def _at(function: str) -> Function:
    def update(x: Tensor, indices: Any, values: Any) -> None:
        places = METHODS["__getitem__"](Iota.operator(product(x.sizes)).view(x.sizes), indices)
        amounts = as_dtype(values, x.dtype.numpy).expand(places.sizes)
        x.copy_(x.flatten().scatter_reduce(0, places.flatten(), amounts.flatten(), function).view(x.sizes))

    return update


UFUNC_METHODS |= {
    "add.accumulate": _running("cumsum", default_axis=0),
    "multiply.accumulate": _running("cumprod", default_axis=0),
    "maximum.accumulate": lambda x, axis=0: x.cummax(axis).values,
    "minimum.accumulate": lambda x, axis=0: x.cummin(axis).values,
    "add.at": _at("sum"),
    "maximum.at": _at("amax"),
    "minimum.at": _at("amin"),
}
