"""The pooling modes of sentence-transformers, written with no branch on data, so that padding can be skipped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class _Tokens(NamedTuple):
    states: torch.Tensor  # [batch, length, width]
    ranks: torch.Tensor  # [batch, length]: each real token's place in its text, from one.
    is_pooled: torch.Tensor  # [batch, length]

    def total(self, is_taken: torch.Tensor) -> torch.Tensor:
        return torch.where(is_taken[..., None], self.states, 0.0).sum(1)

    @property
    def size(self) -> torch.Tensor:
        return self.is_pooled.float().sum(1, keepdim=True).clamp(min=1e-9)


def _first(tokens: _Tokens) -> torch.Tensor:
    """A text of which no token is pooled gives its first position."""
    places = torch.arange(tokens.states.shape[1])
    return tokens.total(places == tokens.is_pooled.int().argmax(1, keepdim=True))


def _last(tokens: _Tokens) -> torch.Tensor:
    return tokens.total(tokens.is_pooled & (tokens.ranks == tokens.ranks.amax(1, keepdim=True)))


def _weighted_mean(tokens: _Tokens) -> torch.Tensor:
    weights = (tokens.ranks * tokens.is_pooled).float()
    weighted = tokens._replace(states=tokens.states * weights[..., None])
    return weighted.total(tokens.is_pooled) / weights.sum(1, keepdim=True).clamp(min=1e-9)


POOLING_MODES: dict[str, Callable[[_Tokens], torch.Tensor]] = {
    "cls": _first,
    "lasttoken": _last,
    "max": lambda tokens: torch.where(tokens.is_pooled[..., None], tokens.states, -torch.inf).amax(1),
    "mean": lambda tokens: tokens.total(tokens.is_pooled) / tokens.size,
    "mean_sqrt_len_tokens": lambda tokens: tokens.total(tokens.is_pooled) / tokens.size.sqrt(),
    "weightedmean": _weighted_mean,
}


def pooled(
    states: torch.Tensor, mask: torch.Tensor, modes: Sequence[str], skipped: torch.Tensor | None
) -> torch.Tensor:
    """Joins the results of the modes. The first `skipped` tokens of each text, its prompt, are left out."""
    ranks = mask.cumsum(1)
    tokens = _Tokens(states, ranks, mask != 0 if skipped is None else (mask != 0) & (ranks > skipped))
    return torch.cat([POOLING_MODES[mode](tokens) for mode in modes], -1)
