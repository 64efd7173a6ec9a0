"""The CUDA kernels of the primitives. A view only changes strides; the others are compiled when they first run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import Context
from functools import partial
from typing import Any

import numpy as np

from anyshape.backends.cuda.copies import copy_array, dense_copy
from anyshape.errors import ArgumentError
from anyshape.gpu import DeviceArray, device_named
from anyshape.graph.ir import argument_key
from anyshape.jit.function import CompiledFunction
from anyshape.jit.options import Options
from anyshape.ops import Primitive
from anyshape.ops.placement import chosen_device, placed_on
from anyshape.ops.views import Clone, Contiguous, Reshape
from anyshape.ops.writes import overwrite_memory
from anyshape.support.pytree import map_instances
from anyshape.tensor import Array, Tensor
from anyshape.tensor.modes import no_grad
from anyshape.tensor.options import CPU

_VARYING_TYPES = ("Tensor", "SymInt", "Scalar")  # A new value of these needs no new code.
_NO_LIMIT = Options(max_programs=1 << 30, strict=True)  # There is no uncompiled form to fall back on.

_compiled: dict[Hashable, CompiledFunction] = {}


def run_primitive(primitive: Primitive, *args: Any) -> Any:
    device = chosen_device()
    assert device is not None
    kind, args = primitive.shape(*args), map_instances(args, Tensor, partial(_moved, device=device))
    if device == CPU:
        return primitive.run(*args)
    if isinstance(primitive, Clone):
        return Tensor._on_gpu(dense_copy(args[0]._resident))
    if primitive.aliases == "never":
        return Context().run(_run_compiled, primitive, device, map_instances(args, Tensor, Tensor._untracked_alias))
    source, *options = args
    array = source._resident
    if isinstance(primitive, Contiguous) and not array.is_row_major:
        return Tensor._on_gpu(dense_copy(array))
    if not isinstance(primitive, Reshape):
        view = _viewed(array, lambda layout: primitive.reference(kind, layout, *options))
    else:
        try:
            view = _viewed(array, lambda layout: np.reshape(layout, options[0], copy=False))
        except ValueError:
            copy = dense_copy(array)
            return Tensor._on_gpu(DeviceArray(copy.device, copy.address, options[0], copy.dtype, copy.owner))
    return primitive.as_view(Tensor._on_gpu(view), *args)


def overwrite(target: Tensor, source: Tensor) -> Tensor:
    if (array := target._resident) is None:
        return overwrite_memory(target, _moved(source, CPU))
    if any(step == 0 and size > 1 for size, step in zip(array.shape, array.strides, strict=True)) and all(array.shape):
        raise ArgumentError("cannot write to a tensor that is expanded or read-only", fix="clone() it first")
    values = _moved(source, target.device)._resident
    copy_array(array, dense_copy(values) if source._memory is target._memory or target._memory.is_foreign else values)
    target._memory.writes += 1
    target._memory.accesses += 1
    return target


def _moved(x: Tensor, device: str) -> Tensor:
    if x.device == device:
        return x
    source = x._resident
    array = x.numpy() if source is None else (source if source.is_row_major else dense_copy(source)).read()
    return Tensor(array) if device == CPU else Tensor._on_gpu(DeviceArray.upload(device_named(device), array, x.dtype))


def _run_compiled(primitive: Primitive, device: str, args: tuple[Any, ...]) -> Any:
    varies = [argument.type.base in _VARYING_TYPES for argument in primitive.operator.schema.arguments]
    fixed = {position: value for position, value in enumerate(args) if not varies[position]}
    key = primitive, device, argument_key(tuple(fixed.values()), id)
    if key not in _compiled:
        _compiled[key] = CompiledFunction(partial(_call, primitive.operator, device, fixed), _NO_LIMIT)
    with no_grad():
        return _compiled[key](*(value for position, value in enumerate(args) if varies[position]))


def _call(operator: Callable[..., Any], device: str, fixed: dict[int, Any], *varying: Any) -> Any:
    given = iter(varying)
    with placed_on(device):
        return operator(*(fixed[at] if at in fixed else next(given) for at in range(len(fixed) + len(varying))))


class _Layout(np.ndarray[Any, Any]):
    """Sizes and strides with no elements behind them, for NumPy to compute a view of."""

    def __repr__(self) -> str:
        return f"<layout of shape {self.shape}>"

    __str__ = __repr__


def _viewed(array: DeviceArray, view: Callable[[Array], Array]) -> DeviceArray:
    layout = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), array.shape, array.strides).view(_Layout)
    viewed = view(layout)
    return array.view(viewed.shape, viewed.strides, viewed.ctypes.data - layout.ctypes.data)
