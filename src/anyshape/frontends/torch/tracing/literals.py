"""Traces `torch.tensor([n, 2 * n])` of symbolic numbers, whose values PyTorch's own version would read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from anyshape.frontends.torch.tracing.proxy import Proxy
from anyshape.shapes import Symbolic
from anyshape.support.pytree import unnested


def literal_tensor(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Returns the tensor if the call builds one from symbolic or traced data, and None otherwise."""
    if name not in ("tensor", "as_tensor", "new_tensor") or len(args) != 1 + (name == "new_tensor"):
        return None
    leaves = unnested(args[-1])
    is_traced = isinstance(args[-1], Symbolic | tuple | list) and any(isinstance(x, Symbolic | Proxy) for x in leaves)
    if not is_traced or not all(isinstance(x, int | float | torch.Tensor) for x in leaves):
        return None
    dtype = kwargs.get("dtype") or (args[0].dtype if args[1:] else reduce(torch.promote_types, map(_dtype_of, leaves)))

    device = kwargs.get("device") or (args[0].device if args[1:] else None)

    def build(data: Any) -> torch.Tensor:
        if isinstance(data, tuple | list):
            return torch.stack(list(map(build, data)))
        if isinstance(data, torch.Tensor):
            return data.detach().reshape(()).to(device or torch.get_default_device(), dtype)
        return torch.full((), +data, dtype=dtype, device=device)

    return build(args[-1]) if not kwargs.get("requires_grad") else None


def _dtype_of(leaf: Any) -> torch.dtype:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype
    return torch.bool if isinstance(leaf, bool) else torch.int64 if isinstance(leaf, int) else torch.get_default_dtype()
