"""Replacements for the functions of `torch.nn` that branch on a tensor's values or convert a module."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.shapes import require
from anyshape.shapes.numbers import condition_of


def detect_causal_mask(_: object, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Answers without reading the mask. A causal mask that is not recognised is applied like any other."""
    return is_causal is True


def encode(
    forward: Callable[..., torch.Tensor],
    self: Any,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    """Runs the encoder without nested tensors. If all padding is on the right, its outputs are zeros, as in eager."""
    layers = copy.copy(self)
    layers.use_nested_tensor, padding = False, src_key_padding_mask
    if mask is not None or not _may_drop_padding(self, src, padding):
        return forward(layers, src, mask, padding, is_causal)
    is_padding = padding != 0
    dropped = is_padding.cumsum(1) > 0
    if getattr(self, "mask_check", True):
        dropped &= (dropped == is_padding).all()
    vars(layers)["norm"] = None
    padding = padding.masked_fill(dropped, -math.inf) if padding.is_floating_point() else padding | dropped
    output = forward(layers, src, None, padding, is_causal).masked_fill(dropped.unsqueeze(-1), 0)
    return output if self.norm is None else self.norm(output)


def _may_drop_padding(encoder: Any, src: torch.Tensor, padding: Any) -> bool:
    first = encoder.layers[0]
    is_fit = getattr(encoder, "use_nested_tensor", False) and not first.training and src.dim() == 3
    if padding is None or not is_fit or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))


def apply_to_module(_: object, module: torch.nn.Module, fn: Callable[..., Any], recurse: bool = True) -> Any:
    """Allows `module.to(x.dtype)` and the like if they change nothing, which is usual in a `forward`."""
    if any(fn(tensor) is not tensor for tensor in (*module.parameters(recurse), *module.buffers(recurse))):
        raise UnsupportedError(
            "converting or moving a module is not supported inside compiled code", fix="do so before"
        )
    return module


def gaussian_loss(original: Any, input: Any, target: Any, var: Any, *args: Any, **kwargs: Any) -> Any:
    """Checks `var` at run time. The original branches on the same test, whose outcome the trace then knows."""
    if isinstance(var, torch.Tensor):
        require(condition_of(torch.any(var < 0).item() == 0), "var has negative entries")
    return original(input, target, var, *args, **kwargs)
