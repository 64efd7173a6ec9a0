"""Numbers as tensors and tensors as numbers, as in `torch.tensor([n, 2 * n])`, where PyTorch would read the values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from anyshape.frontends.torch.tracing.proxy import Proxy
from anyshape.shapes import Symbolic
from anyshape.shapes.numpy_arrays import SymbolicArray
from anyshape.shapes.numpy_scalars import SYMBOLIC_TYPES, python_number
from anyshape.support.pytree import instances_in, map_instances, unnested

_TORCH_DTYPES: dict[type, torch.dtype] = {kind: getattr(torch, kind.__name__) for kind in (np.bool_, *SYMBOLIC_TYPES)}
# By the name of a function that takes a shape, the position of its first size.
_FIRST_SIZE = dict.fromkeys(["empty", "full", "ones", "rand", "randn", "zeros"], 0)
_FIRST_SIZE |= dict.fromkeys(["new_empty", "new_full", "new_ones", "new_zeros"], 1)
_FIRST_SIZE |= dict.fromkeys(["broadcast_to", "expand", "repeat", "reshape", "tile", "view"], 1)


def with_sizes_read(name: str, args: Sequence[Any], read: Callable[[Proxy], Any]) -> Sequence[Any]:
    """Reads each tensor of one element that is given as a size. The bindings cannot, if its own shape is symbolic."""
    if (first := _FIRST_SIZE.get(name)) is None or not any(x.ndim for x in instances_in(args[first:], Proxy)):
        return args
    return (*args[:first], *map_instances(args[first:], Proxy, read))


def literal_tensor(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Returns the tensor if the call builds one from symbolic or traced data, and None otherwise."""
    if name not in ("tensor", "as_tensor", "new_tensor") or len(args) != 1 + (name == "new_tensor"):
        return None
    if isinstance(array := args[-1], SymbolicArray):
        # `as_tensor` shares the array's memory, so it needs the real one.
        data = array.value() if name == "as_tensor" else array.tolist()
        own = {} if args[1:] else {"dtype": kwargs.get("dtype") or _TORCH_DTYPES[array.dtype.type]}
        args, kwargs = (*args[:-1], data), kwargs | own
        make = getattr(torch.Tensor if args[1:] else torch, name)
        return make(*args, **kwargs) if (literal := literal_tensor(name, args, kwargs)) is None else literal
    leaves = unnested(args[-1])
    is_traced = isinstance(args[-1], Symbolic | tuple | list) and any(isinstance(x, Symbolic | Proxy) for x in leaves)
    if not is_traced or not all(isinstance(x, (int, float, torch.Tensor, *_TORCH_DTYPES)) for x in leaves):
        return None
    dtype = kwargs.get("dtype") or (args[0].dtype if args[1:] else reduce(torch.promote_types, map(_dtype_of, leaves)))

    device = kwargs.get("device") or (args[0].device if args[1:] else None)

    def build(data: Any) -> torch.Tensor:
        if isinstance(data, tuple | list):
            return torch.stack(list(map(build, data)))
        if isinstance(data, torch.Tensor):
            return data.detach().reshape(()).to(device or torch.get_default_device(), dtype)
        return torch.full((), +python_number(data), dtype=dtype, device=device)

    return build(args[-1]) if not kwargs.get("requires_grad") else None


def _dtype_of(leaf: Any) -> torch.dtype:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype
    if leaf.__class__ in _TORCH_DTYPES:
        return _TORCH_DTYPES[leaf.__class__]
    return torch.bool if isinstance(leaf, bool) else torch.int64 if isinstance(leaf, int) else torch.get_default_dtype()
