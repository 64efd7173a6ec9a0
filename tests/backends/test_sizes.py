import itertools

import pytest
import torch

import anyshape
from anyshape.shapes.numbers import checked_floor_div, checked_mod, to_user

EDGES = (7, -(2**63), -(2**63) + 1, -7, -2, -1, 1, 2, 3, 2**32, 2**63 - 1)


def carriers(number):
    """Empty tensors, from whose lengths `carried` makes the number."""
    return torch.empty(max(number, 0), 0), torch.empty(max(-1 - number, 0), 0), torch.empty(int(number < 0), 0)


def carried(positive, negative, sign):
    return positive.traced.sizes[0] - negative.traced.sizes[0] - sign.traced.sizes[0]


def test_sizes_divide_as_python_does_and_never_trap():
    def divide(x, left, right):
        # Beneath the user's arithmetic, which would leave to Python whatever comes near 64 bits.
        return [x + to_user(function(carried(*left), carried(*right))) for function in (checked_floor_div, checked_mod)]

    fast, zero = anyshape.compile(divide, strict=True), torch.tensor(0)
    for a, b in itertools.product(EDGES, repeat=2):
        quotient, rest = map(int, fast(zero, carriers(a), carriers(b)))
        assert (quotient % 2**64, rest) == (a // b % 2**64, a % b), (a, b)
    with pytest.raises(ZeroDivisionError):
        fast(zero, carriers(1), carriers(0))
    assert not fast.eager_calls
