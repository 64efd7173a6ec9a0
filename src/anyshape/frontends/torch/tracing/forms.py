"""Functionalization: finds the pure ATen operator behind an in-place or `out=` form."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tracing.proxy import Proxy
from anyshape.shapes import all_of, can_guard, eq, guard, product
from anyshape.tensor import Tensor

_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")


def _inputs(operator: Any) -> list[tuple[str, str]]:
    parameters = private.schema_of(operator).arguments
    return [(p.name, str(p.type)) for p in parameters if not p.is_out and not (p.kwarg_only and p.name in _OPTIONS)]


@cache
def out_names(operator: Any) -> list[str]:
    return [parameter.name for parameter in private.schema_of(operator).arguments if parameter.is_out]


@cache
def pure_form(operator: Any) -> Any:
    """Returns the overload that takes the same inputs and returns what this one writes, or None if there is none."""
    name = private.schema_of(operator).name.removeprefix("aten::")
    if operator.namespace != "aten" or not private.schema_of(operator).is_mutable:
        return None
    if not out_names(operator):
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    for overload in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        if not private.schema_of(overload).is_mutable and _inputs(overload) == _inputs(operator):
            return overload
    return None


def can_rebind(target: torch.Tensor) -> bool:
    """Returns whether the tensor's shape may change in place. The caller's own tensors keep theirs."""
    return isinstance(target, Proxy) and not target.is_argument


def resized_for(target: torch.Tensor, ours: Tensor, result: Tensor) -> bool:
    """Gives an empty `out` tensor the result and its shape, and returns whether it did."""
    same = ours.ndim == result.ndim and all_of(*map(eq, ours.sizes, result.sizes))
    if not can_guard(same) and not guard(eq(product(ours.sizes), 0)):
        return False  # The write checks at run time that the shapes match.
    if can_guard(same) and guard(same):
        return False
    if not can_rebind(target) or not guard(eq(product(ours.sizes), 0)):
        raise UnsupportedError(
            "an `out` tensor that is not empty, or that comes from outside, cannot be resized in compiled code",
            fix="give it the shape of the result, or use the result that the operator returns",
        )
    assert isinstance(target, Proxy)
    target.rebind(result.clone())
    return True
