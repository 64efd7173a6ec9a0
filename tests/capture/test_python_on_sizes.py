"""Python that handles sizes gives eager's answer: symbolically where it can, and under a guard where it cannot."""

import math

import numpy as np
import pytest
import torch
from support import assert_close, assert_matches_eager, traces_of

import anyshape

SYMBOLIC = {
    "len": lambda x: x * len(x),
    "min and max": lambda x: (x[: min(3, len(x))], max(len(x), 2, x.shape[1]), min(x.shape)),
    "isinstance": lambda x: (isinstance(x.shape[0], int), isinstance(x.shape[0], float | str), x + 1),
    "arithmetic": lambda x: (x + (-len(x) // 2), (len(x) - 3) % 4, abs(len(x) - 3), sum(x.shape), math.prod(x.shape)),
    "torch.Size": lambda x: (torch.zeros(x.shape[:1] + (2,)), x.view(torch.Size([-1, len(x)])), x.size()[::-1]),  # noqa: RUF005
    "numel": lambda x: (x / x.numel(), x.numel()),
    "as an index": lambda x: (x[len(x) - 1], x[len(x) // 2 :], torch.arange(len(x)), torch.full((2,), len(x))),
    "torch._check": lambda x: torch._check(len(x) > 0) or x + 1,
    "sqrt": lambda x: x / math.sqrt(len(x)),
    "true division": lambda x: (x * (1 / len(x)), len(x) / 2, isinstance(len(x) / 2, float), math.ceil(len(x) / 2)),
    "rounding": lambda x: (round(len(x) / 2), int(len(x) * 0.7), round(len(x)), divmod(len(x), 2), float(len(x))),
    "torch.tensor": lambda x: (torch.tensor(len(x)), torch.tensor(x.shape), torch.tensor([len(x), 0.5])),
}
SPECIALISING = {
    "powers": lambda x: (x * len(x) ** -0.5, len(x) ** 2, 2 ** len(x), len(x) ** -1, 0.5 ** len(x)),
    "with floats": lambda x: (len(x) * 0.3, len(x) + 0.5, len(x) // 1.5, len(x) % 1.5, len(x) > 2.5, max(len(x), 2.5)),
    "range": lambda x: sum(x[row] * row for row in range(len(x))),
    "iteration": lambda x: [row.sum() for row in x],
    "f-string": lambda x: (f"{len(x)} rows", str(x.shape[0]), f"{x.shape}", "%d" % len(x)),  # noqa: UP031
    "format": lambda x: f"{len(x):03d}",
    "Size.numel": lambda x: x.shape.numel(),
    "list": lambda x: ([1] * len(x), "abcdefgh"[len(x)], len(x) in (2, 5), sorted(x.shape)),
    "branch": lambda x: x + 1 if len(x) % 2 else x - 1,
    "numpy": lambda x: (x * np.sqrt(len(x)), torch.from_numpy(np.arange(len(x))), np.prod(x.shape)),
    "beyond 64 bits": lambda x: (x + min(len(x), 2**64) % 7, x + torch.sym_min(len(x), 2**64), len(x) * 2**70),
    "bits": lambda x: (len(x) << 1, len(x) >> 1, len(x) & 1, len(x).bit_length()),
}
CALLS = [(torch.randn(rows, 3),) for rows in (5, 2, 1, 5)]


@pytest.mark.parametrize("function", SYMBOLIC.values(), ids=SYMBOLIC)
def test_one_trace_serves_every_size(function):
    """Traces that fix a size may still share one program."""
    assert traces_of(assert_matches_eager(function, CALLS)) == 1


@pytest.mark.parametrize("function", SPECIALISING.values(), ids=SPECIALISING)
def test_a_fixed_size_is_guarded(function):
    fast = anyshape.compile(function)
    for (x,) in CALLS:
        assert_close(fast(x), function(x))
    assert fast.eager_calls == 0


def test_a_failed_check_raises_its_own_message():
    fast = anyshape.compile(lambda x: torch._check(len(x) < 3, lambda: f"{len(x)} is too many") or x + 1)
    fast(torch.ones(2))
    with pytest.raises(RuntimeError, match="4 is too many"):
        fast(torch.ones(4))
    assert_close(fast(torch.zeros(1)), torch.ones(1))
