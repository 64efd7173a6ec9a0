"""Gradients at ties and singular points. Those of bounds differ between PyTorch's releases."""

import itertools

import pytest
import torch
from support import assert_close
from torch.nn import functional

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
    rows = list(itertools.product(range(3), repeat=3))
    weights = torch.randn(13, len(rows), generator=torch.Generator().manual_seed(0))
    actual = results_and_gradients(anyshape.compile(bounded), rows, weights)
    assert_close(actual, results_and_gradients(bounded, rows, weights))


def test_the_rules_of_2_14_give_what_it_gives(monkeypatch):
    for key, translation in bounds.SINCE_2_14.items():
        monkeypatch.setitem(TRANSLATIONS, key, translation)
    rows = [(1, 1, 2), (1, 0, 1), (1, 1, 1), (0, 1, 1), (2, 1, 0)]
    _, gradients = results_and_gradients(anyshape.compile(bounded), rows, torch.ones(13, len(rows)))
    assert [gradient.tolist() for gradient in gradients] == [[5, 5, 4, 5, 5], [2, 0, 1.5, 4, 0], [0, 2, 1.5, 0, 4]]


PLACES = torch.tensor([0, 0, 1, 1, 1, 3])
AT_SINGULAR_POINTS = {
    "pointwise": lambda x, y: [
        *(x.xlogy(y), torch.special.xlog1py(x, -y), x.logit(), (x - 1).logit(0.1), torch.special.entr(x)),
        *((-x).acosh(), x.div(y, rounding_mode="trunc"), functional.binary_cross_entropy(x, y, reduction="none")),
    ],
    "reductions": lambda x, y: [
        y.clone().scatter_reduce_(0, PLACES, x, "amax", include_self=False),
        y.index_reduce(0, PLACES, x, "amin", include_self=False),
        functional.embedding_bag(torch.arange(6), x[:, None], torch.tensor([0, 2, 2]), mode="max"),
    ],
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", AT_SINGULAR_POINTS)
def test_gradients_at_singular_points_are_eagers(name):
    def gradients(x, y):
        results = AT_SINGULAR_POINTS[name](x, y)
        return [torch.autograd.grad(z.sum(), (x, y), retain_graph=True, materialize_grads=True) for z in results]

    x, y = (torch.tensor(row, requires_grad=True) for row in ([0, 0, 1, 1, 0.5, 0], [0, 1, 0, 0, 0.5, 1]))
    torch.testing.assert_close(anyshape.compile(gradients, strict=True)(x, y), gradients(x, y), equal_nan=True)


def test_second_derivatives_at_kinks_are_eagers():
    def second(x, y):
        inside = functional.binary_cross_entropy(x / 2 + 0.25, y, reduction="none")
        results = functional.elu(x), functional.prelu(x, y[1:2]), x.cumprod(0), inside
        slopes = [torch.autograd.grad(z.sum(), x, create_graph=True)[0] for z in results]
        return [torch.autograd.grad(z.sum(), (x, y), materialize_grads=True) for z in slopes]

    x, y = (torch.tensor(row, requires_grad=True) for row in ([1, 0, 0.5, 0, 0], [0, 0.25, 0, 1, 0.5]))
    torch.testing.assert_close(anyshape.compile(second, strict=True)(x, y), second(x, y))
