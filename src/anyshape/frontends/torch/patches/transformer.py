"""The two places where `torch.nn`'s transformer reads a mask's values to choose its way."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import transformer

from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.replacing import replaces


@replaces(private.detect_is_causal_mask)
def _is_causal(_: object, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """A causal mask that is not recognised is applied like any other."""
    return is_causal is True


@replaces(transformer.TransformerEncoder.forward)
def _encode(
    forward: Callable[..., torch.Tensor],
    self: Any,
    src: torch.Tensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    """Where all padding is on the right, eager code drops it, and gives zeros in its place."""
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
