"""NumPy on sizes and on scalar arguments gives NumPy's values and types, with one trace wherever it can."""

import math

import numpy as np
import pytest
import torch
from support import assert_close, traces_of
from torch.nn import functional

import anyshape


def assert_same(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, tuple | list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted)
    else:
        assert_close(actual, expected)


def count_traces(function, calls):
    """Compares each call with eager's, and counts the traces."""
    fast = anyshape.compile(function)
    for args in calls:
        assert_same(fast(*args), function(*args))
    assert fast.eager_calls == 0
    return traces_of(fast)


def refuses_odd_sizes(x):
    remainder = (np.array(x.shape) % np.power(2, 1)) > 0
    if remainder.any():
        raise ValueError(f"the axes {np.where(remainder)[0].tolist()} are odd")
    return x.reshape(2, -1).sum(0)


def unpacks(x):
    rows, columns = (np.asarray(x.shape) + 3) // 4
    return x[:rows, :columns], x.new_ones(rows, columns), x[rows - 1], rows, isinstance(rows, int), type(rows).__name__


def writes_through_a_view(x):
    sizes = np.array(x.shape)
    last, copy = sizes[1:], sizes[[1]]
    last *= 2
    sizes[0] = sizes[0] / 2
    return torch.ones(tuple(sizes)), copy.tolist(), last.item()


def sorts_under_a_view(x):
    sizes = np.array(x.shape)
    first = sizes[:1]
    sizes.sort()
    first += 1
    return sizes, first[0]


def shares_with_a_tensor(x):
    sizes = np.array(x.shape)
    return torch.from_numpy(sizes) + 1, torch.as_tensor(sizes) * 2, torch.Tensor(sizes / 2), x[sizes * 0]


SYMBOLIC = {
    "any": refuses_odd_sizes,
    "unpacking": unpacks,
    "writes": writes_through_a_view,
    "prod": lambda x: (x.reshape(np.prod(x.shape)), x / np.prod(x.shape), np.prod(x.shape), np.sum(x.shape[:1])),
    "folds": lambda x: (np.max(x.shape), np.array(x.shape).min(), np.cumprod(x.shape).tolist(), np.all(x.shape)),
    "ceil": lambda x: (
        functional.pad(x, (0, int(np.ceil(len(x) / 4)) * 4)),
        np.floor(len(x) / 3),
        np.round(len(x) / 4),
    ),
    "sqrt": lambda x: (x / np.sqrt(len(x)), np.sqrt(len(x)) * x, np.log2(len(x)), float(np.sqrt(len(x)))),
    "astype": lambda x: np.ceil(np.array(x.shape) / [4, 3]).astype(int).tolist(),
    "float32": lambda x: (tuple(np.array(x.shape, dtype=np.float32) / 7), len(x) * np.float32(0.1)),
    "int32": lambda x: (np.array(x.shape, np.int32)[0] * 2, np.array(x.shape, np.int32).sum(), len(x) + np.int64(1)),
    "comparisons": lambda x: (
        (np.array(x.shape) > 1).all(),
        (np.array(x.shape) == (1, 1)).any(),
        3 in np.array(x.shape),
    ),
    "torch.tensor": lambda x: (torch.tensor(np.array(x.shape) / 2), x.new_tensor(np.array(x.shape)[::-1].copy())),
    "maximum": lambda x: (np.maximum(np.array(x.shape) - 5, 0).tolist(), np.minimum(len(x), 5)),
    "matrix": lambda x: (np.array([x.shape, (1, 2)]) * np.array([[2], [3]])).tolist(),
    "attributes": lambda x: (len(a := np.array(x.shape)), a.shape, a.dtype.name, isinstance(a, np.ndarray), a[0].size),
    "interpolate": lambda x: functional.interpolate(x[None, None], size=tuple(np.array(x.shape) * 2)),
}
SPECIALISING = {
    "returned": lambda x: (np.array(x.shape) * 2, np.array(x.shape) > 4, np.array(len(x))),
    "sorted": sorts_under_a_view,
    "from_numpy": shares_with_a_tensor,
    "functions": lambda x: (np.concatenate([np.array(x.shape), [1]]), np.argmax(np.array(x.shape)), np.mean(x.shape)),
    "arange": lambda x: torch.from_numpy(np.arange((np.array(x.shape) // 2)[0])),
    "wrapping": lambda x: ((np.array(x.shape) * 2**61).tolist(), (np.array(x.shape, np.int32) * 2**29).tolist()),
    "other dtypes": lambda x: (np.array(x.shape, np.uint8) - 7, np.array(x.shape).astype(np.float16)),
    "text": lambda x: (str(np.array(x.shape)), repr(np.prod(x.shape)), f"{np.sqrt(len(x)):.2f}"),
    "negative zero": lambda x: str(np.ceil(-1 / len(x)) * 1),
    "bools": lambda x: [flag is True for flag in (np.array(x.shape) > 4).tolist()],
    "mask": lambda x: np.array(x.shape)[np.array(x.shape) > 4].tolist(),
    "sequences": lambda x: ([0] * np.prod(x.shape), np.prod(x.shape) + [1, 2], list(range(np.min(x.shape)))),  # noqa: RUF005
}
CALLS = [(torch.randn(shape),) for shape in ((6, 4), (2, 8), (10, 6), (4, 4))]


@pytest.mark.parametrize("function", SYMBOLIC.values(), ids=SYMBOLIC)
def test_one_trace_serves_every_size(function):
    assert count_traces(function, CALLS) == 1


@pytest.mark.parametrize("function", SPECIALISING.values(), ids=SPECIALISING)
def test_what_has_no_symbolic_form_is_guarded(function):
    assert count_traces(function, CALLS) > 1


def test_a_branch_on_an_array_of_sizes_is_guarded():
    fast = anyshape.compile(refuses_odd_sizes)
    fast(torch.ones(4, 2))
    with pytest.raises(ValueError, match=r"the axes \[1\] are odd"):
        fast(torch.ones(4, 3))


def test_division_by_zero_gives_what_numpy_does():
    with np.errstate(all="ignore"):
        count_traces(
            lambda x: (np.prod(x.shape) // (len(x) - 2), np.sqrt(len(x) - 4), 1 / (np.sum(x.shape) - 8)), CALLS
        )


ON_SCALARS = {
    "types": lambda x, n: (type(n).__name__, isinstance(n, int), isinstance(n, float), n.dtype.name, n, n.item()),
    "arithmetic": lambda x, n: (
        n * 0.1,
        n / 3,
        n + 1,
        -n,
        abs(n),
        n**2,
        n * len(x),
        len(x) - n,
        n * np.float32(3),
        n > 0,
    ),
    "conversions": lambda x, n: (int(n), float(n), round(n), math.sqrt(n), math.ceil(n), n.astype(np.float32)),
    "tensors": lambda x, n: (x * n, n * x, n - x, x / n, x > n, x[: int(n)]),
}


@pytest.mark.parametrize("kind", [np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("library", [torch.from_numpy, np.asarray, anyshape.from_numpy], ids=["torch", "numpy", "own"])
def test_a_new_value_of_a_scalar_argument_needs_no_trace(kind, library):
    def function(x, n):
        return [part(x, n) for part in ON_SCALARS.values()]

    calls = [
        (library(np.arange(rows, dtype=np.float32)), kind(n)) for rows, n in ((5, 2.3), (4, 3.7), (6, 1.1), (5, 4))
    ]
    assert count_traces(function, calls) == 1


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_float_arithmetic_is_numpys_to_the_last_bit(kind):
    def function(x, n):
        return n * 0.1 + len(x), np.sqrt(n) / 3, torch.tensor(n).dtype

    fast = anyshape.compile(function)
    for n in map(kind, (0.3, 1e-20, 7.7, 1e30)):
        assert fast(torch.ones(3), n) == function(torch.ones(3), n)


def test_an_integer_argument_serves_as_a_size_an_index_and_an_axis():
    calls = [(torch.randn(5, 4), np.int64(n), np.int64(1)) for n in (2, 3, 1)]
    assert count_traces(lambda x, n, axis: (x[n], x[:n].sum(axis), x.topk(n)[0], torch.linspace(0, 1, n)), calls) == 1
    calls = [(x.numpy(), *rest) for x, *rest in calls]
    assert count_traces(lambda x, n, axis: (x[n], x[:n].sum(axis), np.zeros(n), np.arange(n)), calls) == 1


def test_each_type_of_scalar_has_its_own_trace():
    numbers = [2, np.int64(2), np.float32(2), 2.0, np.float64(2), np.uint8(2), np.int64(2**63 - 1)]
    assert count_traces(lambda x, n: (x + 1, n // 1, n / 3), [(torch.ones(2), n) for n in numbers]) == len(numbers)


def test_a_saved_function_takes_other_values_of_a_scalar(tmp_path):
    fast = anyshape.compile(lambda x, gain, n: x[:n] * (gain / 3) if n > 1 else x)
    fast(torch.ones(4), np.float32(0.5), np.int64(2))
    anyshape.save(fast, tmp_path / "file")
    loaded = anyshape.load(tmp_path / "file")
    for _ in range(3):
        assert_close(loaded(torch.ones(4), np.float32(6), np.int64(3)), torch.full((3,), 2.0))
