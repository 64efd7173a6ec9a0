"""What goes into a compiled function, and what comes out."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from support import assert_close, assert_matches_eager, raises_saying, traces_of

import anyshape

KINDS = {"torch": torch.from_numpy, "numpy": np.asarray, "anyshape": anyshape.from_dlpack}


def awkward_matrices(width):
    def sample(*shape):
        return torch.randn(shape).numpy()

    expanded = torch.randn(1, width).expand(4, width).numpy()
    return [
        sample(3, width),
        sample(0, width),
        sample(1, width),
        sample(width, 70).T,
        sample(9, 40)[::2, 1 : width + 1],
        expanded,
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_an_mlp_serves_empty_strided_and_expanded_inputs(kind):
    first, bias, second = (torch.randn(shape).numpy() / 4 for shape in [(8, 33), (33,), (33, 5)])
    weights = [KINDS[kind](weight) for weight in (first, bias, second)]

    @anyshape.compile
    def mlp(x):
        hidden = x @ weights[0] + weights[1]
        return (hidden * (hidden > 0)) @ weights[2]

    for x in awkward_matrices(8):
        result = mlp(KINDS[kind](x))
        assert type(result) is type(weights[0])
        assert_close(result, np.maximum(x @ first + bias, 0) @ second)
    assert len(mlp.programs) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_softmax_chain_serves_empty_strided_and_expanded_inputs(kind):
    def with_numpy(x):
        for scale in 2, -3:
            x = np.exp(x * scale - (x * scale).max(-1, keepdims=True))
            x = x / x.sum(-1, keepdims=True)
        return x

    chain = anyshape.compile(with_numpy if kind == "numpy" else lambda x: ((x * 2).softmax(-1) * -3).softmax(-1))
    for x in [*awkward_matrices(19), *awkward_matrices(1)]:
        assert_close(chain(KINDS[kind](x)), with_numpy(x))
    assert len(chain.programs) == 1


def test_lazily_negated_and_reversed_inputs_are_read_by_value():
    double = anyshape.compile(lambda x: x * 2)
    x = torch.randn(5)
    for argument in x, x._neg_view(), x.numpy()[::-1], x.numpy().astype(">f4"):
        assert_close(double(argument), argument * 2)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    left: object
    right: object


@dataclasses.dataclass
class Doubling:
    left: object
    right: object

    def __post_init__(self):
        self.left = self.left * 2


class Dotted(dict):
    __getattr__ = dict.__getitem__


CONTAINERS = {
    "namedtuple": Pair,
    "frozen dataclass with slots": Frozen,
    "dataclass with post-init": Doubling,
    "namespace": types.SimpleNamespace,
    "dict subclass": Dotted,
    "OrderedDict": collections.OrderedDict,
    "UserDict": collections.UserDict,
    "defaultdict": lambda **items: collections.defaultdict(list, items),
}


def fields(record):
    return (record["left"], record["right"]) if hasattr(type(record), "keys") else (record.left, record.right)


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_records_go_in_and_come_out(make):
    def function(records):
        left, (right, label) = fields(records[0])
        return make(left=left + right, right=[label, {"sum": right.sum()}])

    fast = anyshape.compile(function)
    for length in 3, 5:
        records = [make(left=torch.randn(length), right=(torch.randn(length), "label"))]
        result, expected = fast(records), function(records)
        assert type(result) is type(expected)
        assert_close(fields(result), fields(expected))
    assert len(fast.programs) == 1


def test_results_may_be_named_tuples_sizes_and_plain_values():
    def function(x):
        return x.max(0), x.shape, x.shape[0] * 2, None, "text", 1.5, x.dtype, x.device, x.shape[1] > 0

    fast = assert_matches_eager(function, [(torch.randn(2, 3),), (torch.randn(4, 1),)])
    result = fast(torch.randn(5, 6))
    assert (type(result[0]), type(result[1]), result[1]) == (torch.return_types.max, torch.Size, (5, 6))


def test_identity_is_kept_between_arguments_and_results():
    @anyshape.compile
    def function(x, y):
        total = x + y
        return total, total, x + y, x, x is y

    x, y = torch.randn(3), torch.randn(3)
    for other in x, y, x:
        first, second, equal, given, same = function(x, other)
        assert first is second and given is x and same is (other is x)
        equal.zero_()
        assert_close(first, x + other)


def test_a_result_that_the_caller_changes_does_not_change_the_next():
    weight = torch.ones(3)
    function = anyshape.compile(
        lambda x: (torch.tensor([1.0, 2.0]), torch.from_numpy(np.ones(2)), weight * 2, np.ones(2), x.clone(), [1])
    )
    x = torch.ones(2)
    for result in function(x):
        result[0] = 9
    assert [float(result[0]) for result in function(x)] == [1, 1, 2, 1, 1, 1]


def test_python_arguments_are_told_apart_by_type_and_value():
    scale = anyshape.compile(lambda x, k: 1 / (x * k))
    x = torch.ones(2, dtype=torch.int32)
    for k in 0.0, -0.0, 1, True, 2.5:
        assert_close(scale(x, k), 1 / (x * k))


def test_keywords_in_any_order_share_a_program():
    subtract = anyshape.compile(lambda x, y: x - y)
    x, y = torch.randn(3), torch.randn(1, 3)
    assert_close([subtract(x, y), subtract(y=y, x=x), subtract(x, y=y)], [x - y] * 3)
    assert len(subtract.programs) == 1


def test_equal_devices_share_a_trace():
    move = anyshape.compile(lambda x, device: x.to(device) + 1)
    for _ in range(3):
        assert_close(move(torch.ones(2), torch.device("cpu")), torch.full((2,), 2.0))
    assert traces_of(move) == 1


def test_sizes_that_happen_to_be_equal_are_not_tied():
    shapes = [((3, 3), (3, 3)), ((2, 5), (5, 4)), ((1, 0), (0, 1))]
    assert_matches_eager(torch.matmul, [(torch.randn(left), torch.randn(right)) for left, right in shapes])


@pytest.mark.parametrize(
    ("function", "argument", "message", "read"),
    [
        (lambda x: (x + k for k in (1, 2)), torch.ones(2), "generator", list),
        (lambda x: lambda: x, torch.ones(2), "function", lambda function: function()),
        (lambda x: {x + 1}, torch.ones(2), "set", list),
        (lambda x: x + 1, torch.ones(2, dtype=torch.complex64), "complex64", torch.view_as_real),
        (lambda x: x + 1, torch.ones(2, device="meta"), "meta", repr),
        (lambda x: x * 2, torch.ones(2).to_sparse(), "sparse", repr),
    ],
)
def test_what_cannot_be_passed_or_returned_runs_in_python_or_is_refused(function, argument, message, read):
    with raises_saying(anyshape.UnsupportedError, message):
        anyshape.compile(function, strict=True)(argument)
    with pytest.warns(RuntimeWarning, match=message):
        assert_close(read(anyshape.compile(function)(argument)), read(function(argument)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_list_that_is_passed_may_be_changed(strict):
    fast = anyshape.compile(lambda xs: xs.append(xs[0] + 1), strict=strict)
    for x in torch.randn(3, 2):
        fast(xs := [x])
        assert_close(xs, [x, x + 1])
    assert (traces_of(fast), fast.eager_calls) == (1, 0)
