"""The sampler, which is traced as the end of each step. `tasks/generation/rules.py` describes its inputs.

Each way of choosing takes a number of rows that the call gives, so the ways that are not in use cost nothing.
"""

from __future__ import annotations

import torch
from torch import Tensor

from anyshape.capture.scan import scan
from anyshape.tasks.generation.rules import LOWEST_SCORE

_BLOCK = 256


def choose(
    logits: Tensor, bias: Tensor, seen: Tensor, settings: Tensor, steps: Tensor, uniform: Tensor,
    top_k: int, candidates: int, top_rows: int, whole_rows: int,
) -> Tensor:  # fmt: skip
    """Returns a token for each row, or -1 if there is none to sample."""
    scores, penalty = logits.float(), settings[0]
    repeated = scores.gather(1, seen)
    scores = scores.scatter(1, seen, torch.where(repeated < 0, repeated * penalty, repeated / penalty)) + bias

    best, tokens = scores.narrow(0, 0, top_rows).topk(candidates)
    best = best.masked_fill(best < best.narrow(1, 0, top_k).amin(1, keepdim=True), -torch.inf)
    draws = uniform.narrow(0, 0, top_rows)
    among_best = _picked(tokens, _draw(_kept_weights(best, settings, steps), draws[:, 0]))
    weights = _kept_weights(scores.narrow(0, 0, whole_rows), settings, steps)
    among_all = _draw_in_blocks(weights, uniform.narrow(0, 0, whole_rows))
    return torch.cat([among_best, among_all, scores.argmax(1)]).narrow(0, 0, scores.shape[0])


def _kept_weights(scores: Tensor, settings: Tensor, steps: Tensor) -> Tensor:
    """The nucleus is found without sorting, by bisection for the highest floor that leaves top-p of the mass."""
    temperature, top_p, min_p = settings[1], settings[2], settings[3]
    weights = ((scores - scores.amax(1, keepdim=True)) / temperature).exp()
    wanted = weights.sum(1, keepdim=True) * top_p

    def raise_floor(floor: Tensor, step: Tensor) -> tuple[Tensor, None]:
        mass = torch.where(weights >= (floor + step).exp(), weights, 0).sum(1, keepdim=True)
        return torch.where(mass >= wanted, floor + step, floor), None

    floor, _ = scan(raise_floor, torch.full_like(wanted, LOWEST_SCORE), steps)
    return torch.where(weights >= torch.maximum(floor.exp(), min_p), weights, 0)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    running = weights.cumsum(1)
    total = running[:, -1]
    return torch.where(total > 0, (running < (uniform * total)[:, None]).sum(1), -1)


def _draw_in_blocks(weights: Tensor, uniform: Tensor) -> Tensor:
    """Draws a block, and then a token in it. A running sum over a whole vocabulary could not use vectors."""
    rows, count = weights.shape[0], -(-weights.shape[1] // _BLOCK)
    blocks = torch.nn.functional.pad(weights, (0, count * _BLOCK - weights.shape[1])).view(rows, count, _BLOCK)
    block = _draw(blocks.sum(2), uniform[:, 0])
    own = blocks.gather(1, block.clamp_min(0)[:, None, None].expand(rows, 1, _BLOCK))[:, 0]
    return torch.where(block < 0, block, block * _BLOCK + _draw(own, uniform[:, 1]))


def _picked(tokens: Tensor, places: Tensor) -> Tensor:
    return torch.where(places < 0, places, tokens.gather(1, places.clamp_min(0)[:, None])[:, 0])
