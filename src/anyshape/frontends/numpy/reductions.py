"""NumPy's reductions and products."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.errors import UnsupportedError
from anyshape.frontends.numpy.operands import accumulated, as_dtype, as_floats, as_tensor, listed, promoted
from anyshape.frontends.numpy.table import UFUNCS, Function, offer, offers
from anyshape.ops.einsum import diagonal, einsum, tensordot
from anyshape.ops.pointwise import convert, where
from anyshape.shapes import eq, require
from anyshape.tensor import Tensor


def _over(x: Tensor, axis: Any, keepdims: bool, reduce: Function, **options: Any) -> Tensor:
    if isinstance(axis, tuple) and not axis:  # To NumPy this means no axes, and to PyTorch all of them.
        x, axis, keepdims = x[None], 0, False
    return reduce(x, axis, keepdim=bool(keepdims), **options)


def _method(name: str) -> Function:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _selecting(reduce: Function) -> Function:
    return lambda x, axis=None, *, keepdims=False: _over(x, axis, keepdims, reduce)


def _accumulating(name: str) -> Function:
    def accumulate(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return accumulated(name, x, dtype, lambda x: _over(x, axis, keepdims, _method(name)))

    return accumulate


@offers("mean")
def _mean(x: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    mean = _over(as_floats(x if dtype is None else as_dtype(x, dtype)), axis, keepdims, _method("mean"))
    return mean if dtype is None else as_dtype(mean, dtype)


def _spread(name: str) -> Function:
    def spread(x: Tensor, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
        x = as_floats(x) if dtype is None else as_dtype(x, dtype)
        return _over(x, axis, keepdims, _method(name), correction=ddof)

    return spread


def _without_nan(x: Tensor) -> Tensor:
    return where(x.isnan(), 0, x) if x.dtype.is_floating_point else x


def _mean_of_numbers(x: Tensor, axis: Any, keepdim: bool) -> Tensor:
    x = as_floats(x)
    return _without_nan(x).sum(axis, keepdim) / (~x.isnan()).sum(axis, keepdim)


offer(
    {
        "sum": _accumulating("sum"),
        "prod": _accumulating("prod"),
        "var": _spread("var"),
        "std": _spread("std"),
        "max amax": _selecting(_method("amax")),
        "min amin": _selecting(_method("amin")),
        "argmax": _selecting(_method("argmax")),
        "argmin": _selecting(_method("argmin")),
        "any": _selecting(lambda x, axis, keepdim: x.bool().any(axis, keepdim)),
        "all": _selecting(lambda x, axis, keepdim: x.bool().all(axis, keepdim)),
        "count_nonzero": _selecting(lambda x, axis, keepdim: x.bool().sum(axis, keepdim)),
        "ptp": _selecting(lambda x, axis, keepdim: x.amax(axis, keepdim) - x.amin(axis, keepdim)),
        "nansum": _selecting(lambda x, axis, keepdim: _accumulating("sum")(_without_nan(x), axis, keepdims=keepdim)),
        "nanmean": _selecting(_mean_of_numbers),
        "trace": lambda x, offset=0, axis1=0, axis2=1: _accumulating("sum")(diagonal(x, offset, axis1, axis2), -1),
        "outer": lambda x, y: UFUNCS[np.multiply](as_tensor(x).flatten()[:, None], as_tensor(y).flatten()),
    }
)


@offers("linalg.norm")
def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    count = x.ndim if axis is None else len(listed(axis))
    if ord is not None and (count != 2 if ord == "fro" else count != 1 or isinstance(ord, str)):
        raise UnsupportedError(f"the operator numpy.linalg.norm is not supported with ord={ord!r} over {count} axes")
    return as_floats(x).norm(2 if ord in (None, "fro") else ord, axis, keepdims)


def _product(multiply: Function, *operands: Any) -> Tensor:
    tensors = promoted(*map(as_tensor, operands))
    if tensors[0].dtype.is_floating_point or len(tensors) == 1:
        return convert(multiply(*tensors), tensors[0].dtype)
    return convert(multiply(*(x.long() for x in tensors)), tensors[0].dtype)


@offers("einsum")
def _einsum(equation: Any, *operands: Any, optimize: Any = False) -> Tensor:
    if not isinstance(equation, str):
        raise UnsupportedError("the operator numpy.einsum is not supported with lists of axes", fix="pass an equation")
    return _product(lambda *tensors: einsum(equation, tensors), *operands)


@offers("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(listed, axes)

    def multiply(x: Tensor, y: Tensor) -> Tensor:
        for one, other in zip(left, right, strict=True):
            require(eq(x.sizes[one], y.sizes[other]), "cannot multiply arrays of shapes {} and {}", x.sizes, y.sizes)
        return tensordot(x, y, left, right)

    return _product(multiply, a, b)


@offers("dot")
def _dot(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    if not (x.ndim and y.ndim):
        return UFUNCS[np.multiply](x, y)
    return UFUNCS[np.matmul](x, y) if y.ndim <= 2 else _tensordot(x, y, (-1, -2))


@offers("inner")
def _inner(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    return _tensordot(x, y, (-1, -1) if x.ndim and y.ndim else 0)
