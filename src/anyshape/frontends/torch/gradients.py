"""Compiled programs have no backward pass. Results that need one say so when it is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshape.errors import UnsupportedError


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise UnsupportedError(
            "backward through the result of a compiled function is not supported",
            fix="train the original model, and call the compiled one under torch.no_grad()",
        )


def refuse_backward(results: list[Any], positions: Sequence[int], sources: Sequence[Any]) -> None:
    """Every source is linked, so that no gradient can leave this path out in silence."""
    linked = [source for source in sources if isinstance(source, torch.Tensor) and source.requires_grad]
    with torch.enable_grad():
        marked = _NoBackward.apply([results[position] for position in positions], *linked)
    for position, result in zip(positions, marked, strict=True):
        results[position] = result
