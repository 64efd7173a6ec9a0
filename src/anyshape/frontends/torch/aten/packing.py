"""Packed sequences: the rows of every step in turn, without the padding. `batch_sizes` counts each step's rows."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import ours, translates
from anyshape.ops.assertions import CheckAll
from anyshape.ops.pointwise import where
from anyshape.shapes import eq, gt, require, to_user
from anyshape.tensor import Tensor


@translates("_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    message = "cannot pack shape {} by lengths of shape {}"
    require(x.ndim >= 2 and lengths.ndim == 1, message, x.sizes, lengths.sizes)
    steps = x.transpose(0, 1) if batch_first else x
    for fits in eq(steps.sizes[1], lengths.sizes[0]), gt(lengths.sizes[0], 0):
        require(fits, message, x.sizes, lengths.sizes)
    CheckAll.operator((lengths > 0) & (lengths <= steps.shape[0]), "a length to pack is not within its sequence")
    CheckAll.operator(lengths[:-1] >= lengths[1:], "lengths must be in decreasing order, unless enforce_sorted=False")
    longest = lengths[0].item()
    is_present = ours("arange")(longest).unsqueeze(1) < lengths
    return steps.narrow(0, 0, longest)[is_present], is_present.sum(1)


@translates("_pad_packed_sequence")
def _pad(rows: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, length: Any) -> tuple[Tensor, Tensor]:
    steps, is_present = unpacked(rows, batch_sizes, fill)
    steps = steps.pad([0, 0] * (steps.ndim - 1) + [0, to_user(length) - steps.shape[0]], value=fill)
    return steps.transpose(0, 1) if batch_first else steps, is_present.sum(0)


def unpacked(rows: Tensor, batch_sizes: Tensor, fill: Any) -> tuple[Tensor, Tensor]:
    """Returns the padded rows and a mask of those that are present, both indexed by step and then by sequence."""
    require(batch_sizes.ndim == 1 and rows.ndim > 0, "a packed sequence cannot have the shape {}", rows.sizes)
    numbers = ours("arange")(batch_sizes[0].item())
    is_present = numbers < batch_sizes.unsqueeze(1)
    places = where(is_present, (batch_sizes.cumsum(0) - batch_sizes).unsqueeze(1) + numbers, 0)
    return rows[places].masked_fill(~is_present.view([*places.sizes, *[1] * (rows.ndim - 1)]), fill), is_present
