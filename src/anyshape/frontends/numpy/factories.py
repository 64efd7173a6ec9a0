"""NumPy's functions that make arrays, and those that code passes a shape to.

NumPy offers most of them no way to reach a proxy. So, for the length of a trace, they are replaced in its namespace
by functions that pass on every call without a traced array or a symbolic size among its arguments.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial, wraps
from typing import Any

import numpy as np

from anyshape.frontends.numpy.indexing import take
from anyshape.frontends.numpy.operands import (
    as_dtype,
    as_floats,
    as_tensor,
    is_tracing,
    is_weak,
    listed,
    promoted,
    result_type,
    size_of,
)
from anyshape.frontends.numpy.proxy import ArrayProxy, call
from anyshape.frontends.numpy.table import Function, offer
from anyshape.graph import current_tracer
from anyshape.ops.creation import Iota
from anyshape.ops.pointwise import where
from anyshape.ops.rules import require_valid_sizes
from anyshape.shapes import Symbolic, ceil_div, maximum, to_user
from anyshape.shapes.numbers import value_of
from anyshape.shapes.numpy_arrays import ON_SHAPES, call_function, is_symbolic
from anyshape.support.pytree import instances_in
from anyshape.system.patching import Patches, RebindWhileTracing
from anyshape.tensor import Tensor


def _as_array(value: Any, dtype: Any = None, *, copy: bool | None = None) -> Tensor:
    x = as_tensor(value) if dtype is None else as_dtype(value, dtype)
    return x.clone() if copy else x


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    sizes = tuple(map(size_of, listed(shape)))
    require_valid_sizes(sizes)
    return _as_array(fill_value, dtype).expand(sizes).clone()


def _full_like(x: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return _full(x.shape if shape is None else shape, fill_value, x.dtype.numpy if dtype is None else dtype)


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if result_type(start, stop, step).kind != "i" or not step:
        return np.arange(*map(value_of, (start, stop, step)), dtype=dtype)
    distance = (size_of(stop) - size_of(start)) * (1 if step > 0 else -1)
    steps = Iota.operator(maximum(ceil_div(distance, abs(int(step))), 0))
    return _as_array(steps * step + start, dtype)


def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    first, last = promoted(*(x * 1.0 if is_weak(x) else as_floats(x) for x in (start, stop)))
    count = size_of(num)
    index = Iota.operator(count).view([count, *[1] * max(first.ndim, last.ndim)])
    gaps = to_user(maximum(count - endpoint, 1))
    points = where(index == gaps, last, index.to(first.dtype) * ((last - first) / gaps) + first)
    return _as_array(points.floor() if dtype is not None and np.dtype(dtype).kind in "iu" else points, dtype)


def _right_of_diagonal(rows: Any, columns: Any) -> Tensor:
    return Iota.operator(rows if columns is None else columns) - Iota.operator(rows)[:, None]


_FACTORIES: dict[str, Function] = {
    "array": lambda value, dtype=None, *, copy=True: _as_array(value, dtype, copy=copy),
    "asarray": _as_array,
    "asanyarray": _as_array,
    "ascontiguousarray": lambda value, dtype=None: (x := _as_array(value, dtype)).view(x.sizes or [1]).contiguous(),
    "take": take,  # NumPy looks for a proxy in its table, but not in its indices.
    "arange": _arange,
    "linspace": _linspace,
    "full": _full,
    "zeros": lambda shape, dtype=float: _full(shape, 0, np.dtype(dtype)),
    "ones": lambda shape, dtype=float: _full(shape, 1, np.dtype(dtype)),
    "empty": lambda shape, dtype=float: _full(shape, 0, np.dtype(dtype)),
    "eye": lambda N, M=None, k=0, dtype=float: as_dtype(_right_of_diagonal(N, M) == k, dtype),
    "identity": lambda n, dtype=float: as_dtype(_right_of_diagonal(n, n) == 0, dtype),
    "tri": lambda N, M=None, k=0, dtype=float: as_dtype(_right_of_diagonal(N, M) <= k, dtype),
}
offer(
    {
        "full_like": _full_like,
        "zeros_like empty_like": lambda x, dtype=None, *, shape=None: _full_like(x, 0, dtype, shape=shape),
        "ones_like": lambda x, dtype=None, *, shape=None: _full_like(x, 1, dtype, shape=shape),
    }
)


def _traced_factory(name: str, original: Function) -> Function:
    @wraps(original)
    def factory(*args: Any, **kwargs: Any) -> Any:
        package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        if package not in ("numpy", "anyshape"):  # Their own code needs a real array.
            if name in _FACTORIES and is_tracing() and instances_in([*args, *kwargs.values()], ArrayProxy, Symbolic):
                return call(name, _FACTORIES[name], *args, **kwargs)
            if name in ON_SHAPES and current_tracer() and args and is_symbolic(args[0]):
                return call_function(original, *args, **kwargs)
        return original(*args, **kwargs)

    return factory


def _patches(names: Iterable[str]) -> Patches:
    reason = "it fixes sizes or refuses traced arrays"
    return Patches(*(RebindWhileTracing(f"numpy:{name}", partial(_traced_factory, name), reason) for name in names))


shape_functions = _patches(ON_SHAPES)  # A function of torch tensors needs these too.
traced_factories = _patches(name for name in _FACTORIES if name not in ON_SHAPES)
