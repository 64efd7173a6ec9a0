"""Gradients where an element equals its bound, which differ between PyTorch's releases."""

import itertools

import torch
from support import assert_close

import anyshape
from anyshape.frontends.torch.aten import TRANSLATIONS, bounds


def bounded(x, low, high):
    return torch.stack(
        [
            *(x.clamp(0, 1), x.clamp(1, 1), x.clamp(min=1), x.clamp_min(1), x.clamp_max(1), x.clone().clamp_(max=1)),
            *(x.clamp(low, high), x.clamp(max=high), x.clamp_min(low), x.clamp_max(high), x.clone().clamp_min_(low)),
            *(x.fmax(low), x.fmin(high)),
        ]
    )


def results_and_gradients(function, rows, weights):
    columns = [torch.tensor(column, dtype=torch.float32, requires_grad=True) for column in zip(*rows, strict=True)]
    results = function(*columns)
    return results, torch.autograd.grad(results, columns, weights)


def test_gradients_at_ties_are_those_of_the_installed_release():
    # Before 2.14, eager gives no gradient to either of two equal bounds above the element.
    rows = [(x, low, high) for x, low, high in itertools.product(range(3), repeat=3) if not x < low == high]
    weights = torch.randn(13, len(rows), generator=torch.Generator().manual_seed(0))
    actual = results_and_gradients(anyshape.compile(bounded), rows, weights)
    assert_close(actual, results_and_gradients(bounded, rows, weights))


def test_the_rules_of_2_14_give_what_it_gives(monkeypatch):
    for key, translation in bounds.SINCE_2_14.items():
        monkeypatch.setitem(TRANSLATIONS, key, translation)
    rows = [(1, 1, 2), (1, 0, 1), (1, 1, 1), (0, 1, 1), (2, 1, 0)]
    _, gradients = results_and_gradients(anyshape.compile(bounded), rows, torch.ones(13, len(rows)))
    assert [gradient.tolist() for gradient in gradients] == [[5, 5, 4, 5, 5], [2, 0, 1.5, 4, 0], [0, 2, 1.5, 0, 4]]
