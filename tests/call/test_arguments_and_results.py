"""What goes into a compiled function, and what comes out."""

import collections
import dataclasses
import mmap
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close, assert_matches_eager, raises_saying, traces_of

import anyshape
from anyshape.call.fast_path import FastPath
from anyshape.call.library import frontend_of
from anyshape.call.runner import Runner
from anyshape.frontends.torch import private
from anyshape.frontends.torch.resizable import find_storage_fields
from anyshape.runtime.c_api import StorageFields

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
        (lambda x: {x + 1}, torch.ones(2), "set", list),
        (lambda x: x.float(), torch.ones(2).to(torch.float8_e5m2), "float8_e5m2", repr),
        (lambda x: x + 1, torch.ones(2, device="meta"), "meta", repr),
        (lambda x: x * 2, torch.ones(2).to_sparse(), "sparse", repr),
        (lambda x: x * 2, torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested", repr),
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


on_the_cpu = pytest.mark.skipif("config.getoption('--on-gpu')", reason="a GPU's results are copied through NumPy")


def doubled(x):
    return x * 2, x.sum(0)


@pytest.fixture(params=["general path", "fast path", "loaded"])
def doubling(request, monkeypatch, tmp_path):
    if request.param == "general path":
        monkeypatch.setattr(FastPath, "of", lambda *args: None)
    fast = anyshape.compile(doubled)
    fast(torch.ones(3, 4))
    if request.param == "loaded":
        anyshape.save(fast, tmp_path / "doubled.anyshape")
        fast = anyshape.load(tmp_path / "doubled.anyshape")
    for _ in range(2):
        fast(torch.ones(3, 4))
    if request.param != "general path":
        monkeypatch.setattr(Runner, "run", lambda *args, **options: pytest.fail("the call left the fast path"))
    return fast


def grow_under_a_view(y):
    view, count = y[1:], y.numel()
    y.resize_(5000)[count:] = 7
    view.add_(1)
    return y, view


def free_and_allocate(y):
    size = y.untyped_storage().nbytes()
    y.untyped_storage().resize_(0).resize_(size)
    return y.fill_(3)


RESIZES = {
    "grow": lambda y: y.view(-1).resize_(5000)[: y.numel()],
    "grow twice": lambda y: y.view(-1).resize_(500).resize_(5000)[: y.numel()],
    "shrink": lambda y: y.resize_(y.numel() // 2),
    "out": lambda y: torch.add(torch.arange(500.0), 1, out=y.resize_(0)),
    "view": grow_under_a_view,
    "storage": free_and_allocate,
}


@on_the_cpu
def test_results_can_be_resized(doubling):
    for resize in RESIZES.values():
        for x in torch.randn(3, 4), torch.randn(0, 4):
            assert_close(list(map(resize, doubling(x))), list(map(resize, doubled(x))))


@on_the_cpu
def test_a_result_that_numpy_shares_cannot_grow(doubling):
    for function in doubled, doubling:
        y, _ = function(torch.ones(3, 4))
        shared = y.numpy()
        with pytest.raises(RuntimeError, match="not resizable"):
            y.resize_(5000)
        assert (shared == 2).all()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@on_the_cpu
def test_resized_results_are_freed(doubling):
    def resident_after(calls):
        for _ in range(calls):
            doubling(x)[0].resize_(2 * x.numel())
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    x = torch.ones(1 << 16, 4)
    before = resident_after(20)
    assert resident_after(400) - before < 100 * x.nbytes


@on_the_cpu
def test_results_and_gradients_of_training_can_be_resized():
    def train(function):
        x = torch.linspace(-1, 1, 12).reshape(3, 4).requires_grad_()
        y = function(x)
        with pytest.raises(RuntimeError, match="require grad"):
            y.resize_(5000)
        loss = y.sum()
        y.untyped_storage().resize_(5000)
        loss.backward()
        return y.detach().resize_(5000)[:12], x.grad.resize_(5000)[:12]

    fast = anyshape.compile(lambda x: x.exp())
    for _ in range(3):
        assert_close(train(fast), train(torch.exp))


@pytest.mark.parametrize(
    ("name", "value"), [("TENSOR_OBJECT_BYTES", 16), ("identity_of_storage", lambda x: x._cdata + 8)]
)
def test_an_uncertain_probe_writes_nothing(monkeypatch, name, value):
    monkeypatch.setattr(private, name, value)
    monkeypatch.setattr(StorageFields, "make_resizable", lambda *args: pytest.fail("it wrote to a storage"))
    assert find_storage_fields.__wrapped__() is None


def test_the_probe_ignores_modes():
    expected = find_storage_fields.__wrapped__()
    assert expected
    for mode in torch.device("meta"), torch.inference_mode(), torch._subclasses.FakeTensorMode():
        with mode:
            assert find_storage_fields.__wrapped__() == expected
    assert torch.func.grad(lambda x: x * (find_storage_fields.__wrapped__() == expected))(torch.ones(())) == 1


def test_without_the_fields_results_have_a_fixed_size(monkeypatch):
    frontend = frontend_of(torch.Tensor)
    monkeypatch.setattr(frontend, "_storage_fields", None)
    monkeypatch.setattr(frontend, "access", frontend.access and frontend.access._replace(storage_fields=None))
    fast, x = anyshape.compile(doubled), torch.randn(3, 4)
    for _ in range(3):
        assert_close(results := fast(x), doubled(x))
        assert not any(y.untyped_storage().resizable() for y in results)
