"""What PyTorch's own functions and layers do with sizes leaves them symbolic."""

import copy

import pytest
import torch
from support import assert_close, assert_matches_eager, traces_of
from torch._higher_order_ops.map import map as map_rows

import anyshape

SYMBOLIC = {
    "sym_min": lambda x: (x * torch.sym_min(8 / len(x), 9 / x.shape[1]), torch.sym_min(3, len(x))),
    "sym_max": lambda x: (torch.sym_max(len(x), 2.5), torch.sym_max(0.3, 1 / len(x)), torch.sym_max(*x.shape)),
    "sym_sqrt": lambda x: (x / torch.sym_sqrt(len(x)), torch.sym_sqrt(len(x) / 2), torch._sym_log2(len(x))),
    "sym_float": lambda x: (torch.sym_float(len(x)), torch.sym_float(len(x) / 2)),
    "sym_int": lambda x: (x[: torch.sym_int(len(x) * 0.7)], torch.sym_int(len(x))),
    "sym_ite": lambda x: (torch.sym_ite(len(x) > 2, len(x), 7), torch.sym_ite(torch.sym_not(len(x) > 2), 1, 2)),
    "sym_sum": lambda x: (torch.sym_sum([*x.shape, 1]), torch.sym_sum([len(x), len(x) / 2])),
    "powers": lambda x: (len(x) ** 5, (len(x) - 3) ** 9, (len(x) + x.shape[1]) ** 6, len(x) ** 0, x * len(x) ** 7),
    "vmap": torch.vmap(lambda row: row * 0.5),
}
CALLS = [(torch.randn(rows, 3),) for rows in (5, 2, 1, 7)]


@pytest.mark.parametrize("function", SYMBOLIC.values(), ids=SYMBOLIC)
def test_one_trace_serves_every_size(function):
    assert traces_of(assert_matches_eager(function, CALLS)) == 1


def test_map_is_one_loop():
    fast = anyshape.compile(lambda x: map_rows(lambda row, gain: (row.cumsum(0) * gain, row.sum()), x, x.sum(0)))
    for (x,) in CALLS:
        assert_close(fast(x), (x.cumsum(1) * x.sum(0), x.sum(1)))
    assert traces_of(fast) == 1


def test_a_power_beyond_64_bits_is_exact():
    def function(x):
        return len(x) ** 20, (len(x) - 1) ** 40, len(x) ** 70

    fast = anyshape.compile(function)
    for n in 2, 9, 1000, 1:
        assert fast(torch.ones(n)) == function(torch.ones(n))
    fast = anyshape.compile(lambda x: len(x) ** 20)
    assert [fast(torch.ones(n)) for n in (2, 8, 9, 3)] == [2**20, 8**20, 9**20, 3**20]
    assert traces_of(fast) == 2


def test_a_tensor_of_one_element_is_a_size():
    def function(count):
        return torch.ones(count), torch.zeros((2, count)), count.expand(count, 1)

    assert_matches_eager(function, [(torch.tensor([n]),) for n in (3, 5, 0)])


class Head(torch.nn.Module):
    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.anchors, self.shape = torch.arange(x.shape[1]), x.shape
        return x + self.anchors


def test_a_shape_that_is_kept_in_an_attribute_is_compared_with_the_next():
    fast = anyshape.compile(model := Head())
    for n in 3, 4, 5, 5, 6, 6, 7, 3:
        assert_close(fast(torch.ones(1, n)), Head()(torch.ones(1, n)))
        assert type(model.shape) is torch.Size and list(map(type, model.shape)) == [int, int] and model.shape == (1, n)
    assert len(fast.programs) <= 3 and fast.eager_calls == 0


def test_batch_norm_with_a_plain_average_needs_one_program():
    theirs = torch.nn.BatchNorm1d(3, momentum=None)
    fast = anyshape.compile(ours := copy.deepcopy(theirs))
    for n in range(2, 7):
        x = torch.randn(n, 3)
        assert_close(fast(x).detach(), theirs(x).detach())
        assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_spectrogram_and_its_inverse_need_one_program():
    window = torch.hann_window(64)

    def function(x):
        spectrum = torch.stft(x, 64, window=window, return_complex=True)
        return torch.istft(spectrum, 64, window=window, length=x.shape[-1])

    assert_matches_eager(function, [(torch.randn(shape),) for shape in ((2, 500), (3, 600), (1, 777))])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_guard_on_a_float_shows_the_float(sign):
    fast = anyshape.compile(lambda x: x * (sign * len(x) / 2).as_integer_ratio()[1] * len(str(sign * len(x) / 2)))
    fast(torch.ones(127)), fast(torch.ones(160))
    assert f"== {sign * 63.5}`" in str(fast.explain())


PREDICATES = {
    "equal": torch.equal,
    "Tensor.equal": lambda a, b: a.equal(b.double()),
    "other shape": lambda a, b: torch.equal(a, b[:1]) or torch.equal(a, b[None]),
    "allclose": torch.allclose,
    "Tensor.allclose": lambda a, b: a.allclose(b[:1], atol=0.5, equal_nan=True),
    "is_nonzero": lambda a, b: torch.is_nonzero((a - b).sum()),
}


@pytest.mark.parametrize("predicate", PREDICATES.values(), ids=PREDICATES)
def test_an_operator_that_returns_a_bool_follows_the_weights(predicate):
    a, b = torch.ones(3), torch.ones(3)

    def function(x):
        answer = predicate(a, b)
        return x + 1 if answer is True else x - 1, answer

    fast = anyshape.compile(function)
    for first, second in (1, 1), (1, 1 + 1e-6), (1, 1.25), (1, 3), (torch.nan, torch.nan), (2, 2):
        a.fill_(first), b.fill_(second)
        assert_close(fast(torch.ones(2)), function(torch.ones(2)))
    assert not fast.fallbacks


def test_tensors_of_other_sizes_are_unequal_whatever_they_hold():
    assert_matches_eager(
        lambda x, y: (x + 1, torch.equal(x, y)), [(torch.ones(n), torch.ones(n + 1)) for n in (0, 1, 4)]
    )
