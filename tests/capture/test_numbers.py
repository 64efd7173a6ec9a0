"""Python's ints and floats among the arguments are symbols."""

import dataclasses
import json
import math
import operator
import random
import struct
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_follows_eager

import anyshape

MEAN, VARIANCE = torch.zeros(4), torch.ones(4)

ON_FLOATS = {
    "arithmetic": lambda x, f: (x * f - (1 - f) / 3, f / (x.abs() + 1), x.abs() ** f, 2 ** (x * f), x * -abs(f)),
    "settings": lambda x, f: (torch.add(x, x, alpha=f), x.clamp(-f, f), x.masked_fill(x > f, f), torch.lerp(x, -x, f)),
    "activations": lambda x, f: (
        F.leaky_relu(x, f),
        F.elu(x, f),
        F.softplus(x, f + 1, 2 * f),
        F.hardtanh(x, -f, f + 1),
    ),
    "norms": lambda x, f: (
        F.layer_norm(x, (4,), eps=f + 0.1),
        torch.layer_norm(x, (4,), None, None, f + 0.1),
        F.rms_norm(x, (4,), eps=f + 0.1),
        F.group_norm(x, 2, eps=f + 0.1),
        F.batch_norm(x, MEAN, VARIANCE, eps=f + 0.1),
        F.normalize(x, eps=f + 0.1),
    ),
    "attention": lambda x, f: F.scaled_dot_product_attention(x[None], x[None], x[None], scale=f),
    "dropout": lambda x, f: F.dropout(x, f / 4, training=False) + 1,
    "smoothing": lambda x, f: F.cross_entropy(x, x.argmax(1), label_smoothing=(f + 1) / 4),
    "a loss": lambda x, f: F.huber_loss(x, -x, delta=f + 1),
    "others": lambda x, f: (torch.isclose(x, -x, atol=f), (x / 0).nan_to_num(f, f, -f), F.pad(x, (1, 1), value=f)),
    "factories": lambda x, f: (
        torch.full((2,), f),
        torch.linspace(0, f, 4),
        torch.tensor([f, 1]),
        torch.arange(0, f, 0.3),
    ),
    "math": lambda x, f: (
        math.exp(-f),
        sqrt(f),
        math.log(f + 1, 2),
        math.pow(2, f),
        math.cos(f),
        math.isnan(f),
        f**0.5,
    ),
    "builtins": lambda x, f: (min(f, 1.0), max(f, 0.5, f * f), float(f), isinstance(f, float), type(f) is float),
    "to a size": lambda x, f: (x[: int(len(x) * f)], x[math.ceil(f) :], torch.zeros(round(f * 3)), math.floor(-f)),
    "resizing": lambda x, f: F.interpolate(x[None], scale_factor=f + 0.5, mode="linear"),
    "division": lambda x, f: x * (1 / f),
    "outside the domain": lambda x, f: x * math.log(f),
    "other dtypes": lambda x, f: (x.half() * f, x.double() + f, x.long() * f, x.long() > f),
}
ON_INTS = {
    "arithmetic": lambda x, k: (x * k, x + k // 2, k % 3, -k, k / 2, x.long() * k, x.byte() + k, x**k, k << 2),
    "slices": lambda x, k: (x[:k], x[k:], x[-k:], x[k : k + 2], x[1:k:2], x[..., k - 1 :]),
    "an index": lambda x, k: x[k],
    "narrow": lambda x, k: x.narrow(0, k, 1),
    "factories": lambda x, k: (torch.zeros(k, 2), torch.arange(k), torch.eye(k), x.repeat(k, 1)),
    "a step": lambda x, k: torch.arange(0, 9, abs(k) + 1),
    "shifts": lambda x, k: (x.roll(k, 0), x.tril(k), x.triu(-k), F.pad(x, (k, 0, 0, 1)) if k > -5 else x.tril()),
    "division": lambda x, k: (x.long() // k, 7 % k),
    "builtins": lambda x, k: (min(k, len(x)), max(n for n in (k, 2)), int(k), isinstance(k, int), type(k) is int),
    "a fill": lambda x, k: torch.full((2,), k * 20, dtype=torch.int8),
    "repeat each": lambda x, k: x.repeat_interleave(k, 0),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_one_program_serves_every_float(name):
    calls = [(torch.randn(n, 4), f) for n, f in [(3, 1.0), (5, 0.3), (2, 0.0), (3, 2.5), (4, 1.0)]]
    assert_follows_eager(ON_FLOATS[name], calls)


@pytest.mark.parametrize("name", ON_INTS)
def test_one_program_serves_every_int(name):
    calls = [(torch.rand(n, 4) + 1, k) for n, k in [(3, 1), (5, 3), (2, 0), (4, -1), (3, -4), (3, 7), (1, 2)]]
    assert_follows_eager(ON_INTS[name], calls)


SPECIALISING = {
    "range": lambda x, k: sum((x * i for i in range(k)), x),
    "a dimension": lambda x, k: x.sum(k),
    "minus one": lambda x, k: (x.view(k, 12 // abs(k)), x.expand(k if k < 0 else 3, 4)),
    "a key": lambda x, k: x * {1: 2.0, -1: 3.0}.get(k, 4.0),
    "a branch": lambda x, k: x + 1 if (k > 0) is True else x,
    "text": lambda x, k: f"{k} {k / 2:.2f} {k!r}",
    "a library in C": lambda x, k: (json.dumps({"k": k}), struct.pack("i", k)),
    "an integer power": lambda x, k: x.long() ** abs(k),
    "match": lambda x, k: next(name for name, kind in [("bool", bool), ("int", int)] if isinstance(k, kind)),
}


@pytest.mark.parametrize("name", SPECIALISING)
def test_what_needs_the_value_gets_it_under_a_guard(name):
    assert_follows_eager(SPECIALISING[name], [(torch.randn(3, 4), k) for k in (1, -1, 2, 1)], programs=3)


def test_a_generator_that_is_seeded_with_an_argument_runs_in_python():
    fast = anyshape.compile(lambda x, k: x * random.Random(k).random())
    with pytest.warns(RuntimeWarning, match="Random"):
        for k in 1, -1, 2, 1:
            assert_close(fast(torch.ones(2), k), torch.ones(2) * random.Random(k).random())


def test_ints_floats_and_bools_are_never_taken_for_each_other():
    calls = [(torch.arange(3), number) for number in (1, 1.0, True, 2, 2.0, False, 0.0, -0.0, math.nan, math.inf)]
    assert_follows_eager(lambda x, number: (x * number, 1 / (x * 0.0 + 1) / number), calls, programs=4)


def test_numbers_may_be_nested_and_named_in_any_order():
    @dataclasses.dataclass
    class Settings:
        gain: float
        crop: tuple

    def function(x, settings, *, low, high):
        return (x[settings.crop[0] : settings.crop[1]] * settings.gain).clamp(low, high), settings.gain

    fast, x = anyshape.compile(function), torch.randn(9)
    assert_close(
        fast(x, Settings(2.0, (1, 5)), low=-1.0, high=0.5), function(x, Settings(2.0, (1, 5)), low=-1.0, high=0.5)
    )
    assert_close(
        fast(x, Settings(3.0, (0, 7)), high=2.0, low=0.0), function(x, Settings(3.0, (0, 7)), low=0.0, high=2.0)
    )
    assert len(fast.programs) == 1


@pytest.mark.parametrize("ones", [np.ones, anyshape.ones], ids=["numpy", "anyshape"])
def test_arrays_and_our_own_tensors_take_them_too(ones):
    def function(x, k, f):
        return x[:k] * f + k, f / (x + 1), x * (f / math.sqrt(len(x))), x > f

    assert_follows_eager(function, [(ones(n), k, f) for n, k, f in [(4, 2, 0.5), (1, 0, 2.0), (7, -2, -1.0)]])


def test_int_and_float_still_mean_the_types_where_they_are_not_called():
    def function(x, k):
        return x.to(dtype=int) + int(k), torch.ones(1, dtype=float), int.from_bytes(b"\1"), isinstance(k, int | str)

    code = function.__code__
    assert_follows_eager(function, [(torch.ones(2), 2), (torch.ones(2), 3)])
    assert function.__code__ is code


FUNCTIONS = [
    operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.lt,
    operator.ge, operator.eq, min, max, lambda a, b: a * a * b, lambda a, b: abs(a) ** 0.5 + b,
    lambda a, b: math.floor(a * 0.7) - math.ceil(b / 3), lambda a, b: round(a / 2) + int(b * 1.5),
]  # fmt: skip
INTS = [3, 0, -1, 90, -7, 2**31, 2**53 + 1, 2**62, -(2**62), 2**63 - 1, 2**70]
FLOATS = [0.7, -0.0, 2.5, -3.0, 2.0**53, 1e308, 5e-324, math.inf, math.nan]


@pytest.mark.filterwarnings("ignore:anyshape runs")
@pytest.mark.parametrize("number", range(len(FUNCTIONS)))
def test_compiled_arithmetic_is_pythons_to_the_last_bit(number):
    """Guards are tested by generated code, and results computed by it where a tensor can hold them."""
    function, rng = FUNCTIONS[number], random.Random(number)

    def outcome(run, *args):
        try:
            return repr(run(*args))
        except (ArithmeticError, ValueError) as error:
            return next(kind for kind in (ZeroDivisionError, OverflowError, ValueError) if isinstance(error, kind))

    def in_a_tensor(a, b):
        result = function(a, b)
        dtype = torch.float64 if isinstance(result, float) else torch.int64
        return result, torch.full((), result, dtype=dtype) if dtype is torch.float64 or abs(result) < 2**63 else None

    def exactly(run):
        return lambda *args: [x.item() if isinstance(x, torch.Tensor) else x for x in run(*args)]

    for lefts, rights in (INTS, INTS), (INTS, FLOATS), (FLOATS, FLOATS):
        fast = anyshape.compile(in_a_tensor, max_programs=3)
        for pair in [(lefts[0], rights[0]), *((rng.choice(lefts), rng.choice(rights)) for _ in range(40))]:
            assert outcome(exactly(fast), *pair) == outcome(exactly(in_a_tensor), *pair), pair


COUNTS = {
    "linspace": lambda x: (torch.linspace(0, 1, len(x)), torch.linspace(-1, len(x), steps=len(x), dtype=torch.float64)),
    "triangles": lambda x: (torch.triu_indices(len(x), len(x), 1), torch.tril_indices(3, len(x), offset=len(x) - 4)),
    "diagonal": lambda x: x.expand(5, -1).diagonal(len(x) - 3),
    "histogram": lambda x: torch.histc(x, len(x), -1, 1),
    "one-hot": lambda x: F.one_hot(x.argsort(), len(x)),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_size_stays_symbolic_where_pytorch_takes_a_plain_int(name):
    fast = anyshape.compile(COUNTS[name])
    for length in 4, 1, 2, 9:
        x = torch.randn(length)
        assert_close(fast(x), COUNTS[name](x))
    assert (len(fast.programs), fast.eager_calls, fast.fallbacks) == (1, 0, [])
