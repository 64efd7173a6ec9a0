"""Attention that is written out is fused when nothing else reads its scores, and gives eager's NaN."""

import math

import pytest
import torch
from support import assert_close, assert_matches_eager

import anyshape


def scaled(q, k, v, hidden, bias):
    return (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1) @ v


def filled(q, k, v, hidden, bias):
    k = k.masked_fill(hidden.all(2)[..., None], torch.nan)
    return torch.dropout((q @ k.mT * 0.3).masked_fill(hidden, -torch.inf).softmax(-1), 0.1, False) @ v


def masked_twice(q, k, v, hidden, bias):
    scores = torch.where(~hidden, torch.einsum("bhid,bhjd->bhij", q * 9, k), -5.0) - bias.clamp(-3)
    scores = (scores * q[:1, :, :1, :1].cos()).masked_fill(bias > 1, -1e9) / 2
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1, torch.float32).to(q.dtype), v)


def heads_in_the_batch(q, k, v, hidden, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(*q.shape[:3], k.shape[2])
    return torch.bmm(scores.masked_fill(hidden, -1e4).flatten(0, 1).softmax(-1), v.flatten(0, 1))


def weights_returned(q, k, v, hidden, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def over_queries(q, k, v, hidden, bias):
    return (q @ k.mT).softmax(-2) @ v


def subtracted(q, k, v, hidden, bias):
    return (bias - q @ k.mT).softmax(-1) @ v


def operands(batch, heads, queries, keys, width):
    hidden = torch.rand(batch, 1, queries, keys) < 0.4
    hidden[:, :, 1::3] = hidden[..., 2::5] = True
    bias = torch.randn(heads, queries, keys).masked_fill(hidden[0], -torch.inf)
    return *(torch.randn(batch, heads, n, width) for n in (queries, keys, keys)), hidden, bias


FUSED = scaled, filled, masked_twice, heads_in_the_batch


@pytest.mark.parametrize("function", [*FUSED, weights_returned, over_queries, subtracted])
def test_it_is_fused_or_kept(function):
    sizes = [(2, 3, 5, 7, 4), (1, 1, 1, 1, 1), (2, 2, 37, 19, 9), (1, 2, 3, 0, 4)]
    fast = assert_matches_eager(function, [operands(*each) for each in (sizes if function in FUSED else sizes[:1])])
    assert ("written_out_attention(" in str(fast.programs[0].graph)) == (function in FUSED)


def test_gradients_are_eagers():
    def gradients(function):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(function(*leaves, hidden, bias).square().sum(), leaves)

    q, k, v, hidden, bias = operands(2, 3, 5, 7, 4)
    assert_close(gradients(anyshape.compile(heads_in_the_batch)), gradients(heads_in_the_batch))
