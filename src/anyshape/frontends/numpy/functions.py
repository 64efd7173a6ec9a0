"""NumPy's ufuncs, functions and array methods in terms of our operators, with NumPy's dtypes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anyshape.errors import UnsupportedError
from anyshape.frontends.numpy.proxy import FUNCTIONS, METHODS, UFUNCS
from anyshape.ops import pointwise
from anyshape.ops.arithmetic import isnan
from anyshape.ops.creation import filled
from anyshape.ops.joining import cat
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import axis_of
from anyshape.ops.views import Stride
from anyshape.shapes import SymInt, eq, require
from anyshape.tensor import DType, Tensor
from anyshape.tensor.core import named_operator
from anyshape.tensor.dtype import from_numpy_dtype

Function = Callable[..., Any]


def _is_weak(operand: Any) -> bool:
    """A Python number takes the dtype of the arrays that it meets."""
    return type(operand) in (int, float, SymInt)


def _as_tensor(operand: Any) -> Tensor:
    return operand if isinstance(operand, Tensor) else Tensor(np.asarray(operand))


def _as(operand: Any, dtype: np.dtype[Any]) -> Tensor:
    ours = from_numpy_dtype(dtype)
    if _is_weak(operand):
        return filled((), operand.size if isinstance(operand, SymInt) else operand, ours)
    return convert(_as_tensor(operand), ours)


def _promoted(*operands: Any) -> list[Tensor]:
    kinds = [(0.0 if type(x) is float else 0) if _is_weak(x) else _as_tensor(x).dtype.numpy for x in operands]
    return [_as(operand, np.result_type(*kinds)) for operand in operands]


def _define_ufunc(ufunc: np.ufunc, operator: Function) -> None:
    def call(*operands: Any) -> Tensor:
        kinds = [(float if type(x) is float else int) if _is_weak(x) else _as_tensor(x).dtype.numpy for x in operands]
        *inputs, output = ufunc.resolve_dtypes((*kinds, None))
        tensors: list[Any] = [_as(operand, dtype) for operand, dtype in zip(operands, inputs, strict=True)]
        if ufunc is np.power and type(operands[1]) in (int, float):
            tensors[1] = operands[1]  # A constant exponent has cheaper forms.
        return convert(operator(*tensors), from_numpy_dtype(output))

    UFUNCS[ufunc] = call


def _zero_for_zero_divisor(divide: Function) -> Function:
    return lambda x, divisor: (
        divide(x, divisor) if x.dtype.is_floating_point else where(divisor == 0, 0, divide(x, divisor))
    )


_SAME = """
    add bitwise_and bitwise_or bitwise_xor ceil cos exp expm1 floor isfinite isinf isnan log log1p log2 logical_and
    logical_not logical_or logical_xor matmul maximum minimum sin sqrt square tanh trunc
"""
_RENAMED = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "negative": "neg", "positive": "clone",
    "absolute": "abs", "fabs": "abs", "invert": "bitwise_not", "rint": "round", "equal": "eq", "not_equal": "ne",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip
for _name in (*_SAME.split(), *_RENAMED):
    _define_ufunc(getattr(np, _name), named_operator(f"anyshape::{_RENAMED.get(_name, _name)}"))
_define_ufunc(np.floor_divide, _zero_for_zero_divisor(pointwise.floored_quotient))
_define_ufunc(np.remainder, _zero_for_zero_divisor(pointwise.floored_rest))
_define_ufunc(np.fmod, _zero_for_zero_divisor(pointwise.truncated_rest))
_define_ufunc(np.sign, lambda x: where(isnan(x), x, x.sign()))


def _offers(*names: str) -> Callable[[Function], Function]:
    """As the NumPy functions with these names, and as the array methods."""

    def register(function: Function) -> Function:
        for name in names:
            if hasattr(np.ndarray, name):
                METHODS[name] = function
            if hasattr(np, name):
                FUNCTIONS[getattr(np, name)] = function
        return function

    return register


def _define_reduction(names: Sequence[str], reduce: Function, in_floats: bool = False) -> None:
    @_offers(*names)
    def call(
        x: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False, **options: Any
    ) -> Any:
        if unknown := options.keys() - ({"ddof"} if names[0] in ("var", "std") else set()) - {"dtype"}:
            raise UnsupportedError(f"the operator numpy.{names[0]} is not supported with {', '.join(sorted(unknown))}")
        dtype = options.pop("dtype", None) or (np.float64 if in_floats and not x.dtype.is_floating_point else None)
        x, axis = x if dtype is None else _as(x, np.dtype(dtype)), dim if axis is None else axis
        if axis == ():  # No axes, where PyTorch's spelling means all.
            x, axis, keepdims, keepdim = x[None], 0, False, False
        result = reduce(x, axis, keepdims or keepdim, **options)
        return result if dtype is None else _as(result, np.dtype(dtype))


for _names in ["sum"], ["prod"], ["amax", "max"], ["amin", "min"], ["argmax"], ["argmin"]:
    _define_reduction(_names, named_operator(f"anyshape::{_names[0]}"))
_define_reduction(["any"], lambda x, axis, keep: x.bool().any(axis, keep))
_define_reduction(["all"], lambda x, axis, keep: x.bool().all(axis, keep))
_define_reduction(["mean"], named_operator("anyshape::mean"), in_floats=True)
_define_reduction(["var"], lambda x, axis, keep, ddof=0: x.var(axis, correction=ddof, keepdim=keep), in_floats=True)
_define_reduction(["std"], lambda x, axis, keep, ddof=0: x.std(axis, correction=ddof, keepdim=keep), in_floats=True)


def _define_like(name: str, value: int) -> None:
    _offers(f"{name}_like")(lambda x, dtype=None: _full_like(x, value, dtype))


@_offers("full_like")
def _full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return _as(fill_value, np.dtype(dtype or x.dtype.numpy)).expand(x.sizes).clone()


_define_like("zeros", 0)
_define_like("ones", 1)
_define_like("empty", 0)

_offers("shape")(lambda x: x.shape)
_offers("ndim")(lambda x: x.ndim)
_offers("copy")(lambda x: x.clone())
_offers("ravel")(lambda x: x.reshape(-1) if x.ndim != 1 else x.contiguous())
_offers("flatten")(lambda x: x.flatten().clone())
_offers("astype")(lambda x, dtype, copy=True: x.to(dtype=from_numpy_dtype(np.dtype(dtype)), copy=copy))
_offers("swapaxes")(lambda x, axis1, axis2: x.transpose(axis1, axis2))
_offers("broadcast_to")(lambda x, shape: x.expand(shape))
_offers("ascontiguousarray")(lambda x: x.contiguous())
_offers("tril")(lambda x, k=0: x.tril(k))
_offers("triu")(lambda x, k=0: x.triu(k))
_offers("where")(lambda condition, x, y: where(_as(condition, np.dtype(bool)), *_promoted(x, y)))
_offers("stack")(lambda arrays, axis=0: named_operator("anyshape::stack")(_promoted(*arrays), axis))
_offers("concatenate")(lambda arrays, axis=0: cat(_promoted(*arrays), axis))
_offers("outer")(lambda x, y: UFUNCS[np.multiply](_as_tensor(x).flatten()[:, None], _as_tensor(y).flatten()))


def _euclidean_norm(x: Tensor, *, axis: Any = None, keepdims: bool = False) -> Tensor:
    return (x if x.dtype.is_floating_point else convert(x, DType.float64)).norm(2.0, axis, keepdims)


FUNCTIONS[np.linalg.norm] = _euclidean_norm


@_offers("reshape")
def _reshape(x: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    return x.reshape(*sizes) if shape is None else x.reshape(shape)


@_offers("transpose")
def _transpose(x: Tensor, *order: Any, axes: Any = None) -> Tensor:
    order = order if axes is None else (axes,)
    return x.T if order in ((), (None,)) else x.permute(*order)


@_offers("expand_dims")
def _expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    axes = [axis] if isinstance(axis, int) else axis
    for position in sorted(axis_of(one, x.ndim + len(axes)) for one in axes):
        x = x.unsqueeze(position)
    return x


@_offers("squeeze")
def _squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    for one in () if axis is None else [axis] if isinstance(axis, int) else axis:
        require(eq(x.sizes[axis_of(one, x.ndim)], 1), "cannot squeeze axis {} of shape {}", one, x.sizes)
    return x.squeeze(axis)


@_offers("clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    raised = x.clone() if min is None else UFUNCS[np.maximum](x, min)
    return raised if max is None else UFUNCS[np.minimum](raised, max)


@_offers("dot")
def _dot(x: Any, y: Any) -> Tensor:
    ranks = _as_tensor(x).ndim, _as_tensor(y).ndim
    if ranks[1] > 2:
        raise UnsupportedError("the operator numpy.dot is not supported beyond two axes on the right", fix="use @")
    return UFUNCS[np.matmul](x, y) if all(ranks) else UFUNCS[np.multiply](_as_tensor(x), _as_tensor(y))


def _checked_key(key: Any) -> tuple[Any, ...]:
    parts = key if isinstance(key, tuple) else (key,)
    selecting = [i for i, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))]
    has_array = any(isinstance(part, list | tuple) or getattr(part, "ndim", 0) for part in parts)
    # Here NumPy and PyTorch order the result's axes differently.
    if has_array and selecting[-1] - selecting[0] >= len(selecting):
        raise UnsupportedError("index arrays and integers with a slice between them are not supported")
    return parts


@_offers("__getitem__")
def _get_item(x: Tensor, key: Any) -> Tensor:
    parts = list(_checked_key(key))
    spanned = x.ndim - sum(part is not None and part is not ... for part in parts)
    axis = 0
    for position, part in enumerate(parts):
        if isinstance(part, slice) and part.step is not None and part.step < 0 and axis < x.ndim:
            size = x.sizes[axis]
            x = Stride.operator(x, axis, size - 1, size, -1)
            start, stop = (None if bound is None else -1 - bound for bound in (part.start, part.stop))
            parts[position] = slice(start, stop, -part.step)
        axis += spanned if part is ... else part is not None
    return x[tuple(parts)]


@_offers("__setitem__")
def _set_item(x: Tensor, key: Any, value: Any) -> None:
    x[_checked_key(key)] = _as(value, x.dtype.numpy)
