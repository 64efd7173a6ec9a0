"""Writes to arguments, to buffers and through views leave memory as eager code leaves it."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from support import assert_close, assert_follows_eager, raises_saying
from torch import nn

import anyshape
from anyshape.runtime.weights import Prepacked
from anyshape.shapes import evaluate, product

SHAPES = [(3, 3), (1, 1), (2, 7), (5, 1), (0, 4), (4, 0), (6, 20)]


def whole(x):
    before = x + 0
    x.mul_(2).add_(1)
    return before, x


def through_a_chain_of_views(x):
    corner = x.T[1:, ::2]
    corner[None].neg_()
    x[-1:] += 3
    return corner * 1


def by_mask_and_index(x):
    x[x > 0.5] = 0
    x[x[:, 0] < 0] *= 2
    x[torch.tensor([0, -1]), 0] = 7.0
    return x.sum(1)


def rows_swap(x):
    x[0], x[-1] = x[-1].clone(), x[0].clone()


def diagonal_and_pieces(x):
    x.diagonal().add_(1)
    left, right = x.tensor_split(2, 1)
    left.copy_(right.sum(1, keepdim=True))
    return right.zero_()


def up_to_a_size_in_the_data(x):
    x[: (x > 1).sum()] = -1


def through_a_reshape(x):
    x.reshape(-1)[::3] = 0


def to_a_temporary(x):
    y = x * 2
    row = y[:1]
    y += x
    row.clamp_(min=0)
    return y, row


@pytest.mark.parametrize(
    "function",
    [
        whole, through_a_chain_of_views, by_mask_and_index, rows_swap, diagonal_and_pieces, up_to_a_size_in_the_data,
        through_a_reshape, to_a_temporary,
    ],
)  # fmt: skip
def test_one_program_writes_as_eager_does(function):
    assert_follows_eager(function, [(torch.randn(shape),) for shape in SHAPES])


@pytest.mark.parametrize("function", [whole, through_a_chain_of_views, by_mask_and_index, through_a_reshape])
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1::2, 2:], lambda x: x[2:4]])
def test_a_write_to_a_strided_argument_reaches_only_its_elements(function, view):
    theirs = torch.randn(6, 7)
    ours, fast = theirs.clone(), anyshape.compile(function)
    assert_close(fast(view(ours)), function(view(theirs)))
    assert_close(ours, theirs)
    assert fast.eager_calls == 0


@pytest.mark.parametrize("kind", [torch.Tensor.numpy, anyshape.from_dlpack])
def test_arrays_and_our_own_tensors_are_written_too(kind):
    def function(x, y):
        x[1:, ::2] += 1
        y.T[0] *= 2
        return x.sum() + y.sum()

    fast, theirs = anyshape.compile(function), torch.randn(5, 6)
    ours = theirs.clone()
    for first, second in (np.s_[:2], np.s_[2:]), (np.s_[:4], np.s_[1:]), (np.s_[:], np.s_[::2]):
        assert_close(fast(kind(ours)[first], kind(ours)[second]), function(theirs[first], theirs[second]))
        assert_close(ours, theirs)
    assert fast.eager_calls == 0


def test_arguments_that_overlap_in_any_way_share_one_more_program():
    def function(x, y):
        before = y * 1
        x += 1
        between = y * 1
        y[::2] *= 3
        return before, between, x * 1

    fast, theirs = anyshape.compile(function), torch.arange(12.0)
    ours = theirs.clone()
    pairs = np.s_[:6, 6:], np.s_[:8, 4:], np.s_[:, :], np.s_[::2, 1::2], np.s_[3:5, :], np.s_[::3, 2::2], np.s_[:0, :]
    for first, second in pairs:
        assert_close(fast(ours[first], ours[second]), function(theirs[first], theirs[second]))
        assert_close(ours, theirs)
    assert (len(fast.programs), fast.eager_calls) == (2, 0)
    assert_close(fast(ours, ours), function(theirs, theirs))
    assert_close(ours, theirs)


def test_a_written_argument_that_is_returned_is_the_callers_own():
    x = torch.ones(3)
    version = x._version
    assert anyshape.compile(lambda x: x.add_(1))(x) is x
    assert x.tolist() == [2, 2, 2] and x._version > version


def test_memory_seen_as_two_dtypes_runs_uncompiled_with_a_warning():
    x = torch.ones(4)
    with pytest.warns(RuntimeWarning, match="as other elements"):
        bits = anyshape.compile(lambda x, bits: (x.zero_(), bits + 1)[1])(x, x.view(torch.int32))
    assert bits.tolist() == [1] * 4


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 4))
        self.register_buffer("filled", torch.zeros(1, dtype=torch.long))
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        start = int(self.filled)
        self.average.mul_(0.9).add_(x.sum(0), alpha=0.1)
        torch._check(len(x) + start <= 20)
        self.rows[(start + torch.arange(len(x))) % 8] = x
        self.filled += len(x)
        return x @ self.rows.T + self.average.sum()


@torch.no_grad()
@pytest.mark.parametrize("strict", [False, True])
def test_buffers_follow_eager_from_call_to_call_and_a_failed_strict_call_leaves_them(strict):
    theirs, ours = Ring(), Ring()
    fast = anyshape.compile(ours, strict=strict)
    for rows in 2, 1, 0, 7, 6:
        x = torch.randn(rows, 4)
        assert_close(fast(x), theirs(x))
        assert_close(ours.state_dict(), theirs.state_dict())
    x = torch.randn(5, 4)
    for model in [fast] if strict else [fast, theirs]:
        with pytest.raises(RuntimeError):
            model(x)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


@pytest.mark.parametrize(
    ("fail", "error", "words"),
    [
        (lambda x, n: anyshape.check(n.item() < 5), anyshape.ShapeError, "check"),
        (lambda x, n: x[n[None]], IndexError, "out of range"),
        (lambda x, n: x.narrow(0, 0, n.item()), RuntimeError, "cannot take"),
    ],
)
@pytest.mark.parametrize(("strict", "writes"), [(True, 1), (False, 2)])
def test_a_failed_assertion_gives_its_line_and_value_and_writes_nothing_if_strict(fail, error, words, strict, writes):
    @anyshape.compile(strict=strict)
    def function(x, n):
        x.add_(1)
        return fail(x, n)

    x = torch.zeros(5)
    function(x, torch.tensor(2))
    with raises_saying(error, words) as caught:
        function(x, torch.tensor(777))
    assert f"test_writes.py:{fail.__code__.co_firstlineno}" in str(caught.value) and "777" in str(caught.value)
    assert x.tolist() == [writes] * 5


class Decoder(nn.Module):
    def __init__(self, room):
        super().__init__()
        self.project = nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(2, room, 16))

    def forward(self, x, position, cache=None):
        cache = self.cache if cache is None else cache
        cache[:, position] = self.project(x)
        return (cache[:, : position + 1] @ x[..., None]).softmax(1)


@torch.no_grad()
@pytest.mark.parametrize("is_argument", [False, True], ids=["buffer", "argument"])
def test_a_write_to_a_cache_neither_copies_it_nor_packs_weights_again(is_argument, monkeypatch):
    room, preparations = 1009, []
    prepare = Prepacked.__init__
    monkeypatch.setattr(Prepacked, "__init__", lambda *args: preparations.append(1) or prepare(*args))
    theirs = Decoder(room)
    ours = copy.deepcopy(theirs)
    fast, caches = anyshape.compile(ours), [torch.zeros(2, room, 16) if is_argument else None for _ in range(2)]
    for position in range(5):
        x = torch.randn(2, 16)
        assert_close(fast(x, position, caches[0]), theirs(x, position, caches[1]))
    assert_close((ours.cache, caches[0]), (theirs.cache, caches[1]))
    (program,) = fast.programs
    plan = program._main.schedule
    sizes = {size: room if "cache.shape[1]" in str(size) else 2 for size in plan.symbols}
    stored = [*map(product, plan.outputs.values()), *plan.memory.slot_bytes]
    assert max(evaluate(size, sizes) for size in stored) < room and not plan.memory.dynamic
    assert len(preparations) == 1


VIEWS = [
    "{}.T", "{}[1:]", "{}[:, ::2]", "{}[-2:, :-1]", "{}[:, 1:3]", "{}[None][0]", "{}.diagonal()[None]", "{}.detach()",
    "{}.reshape(1, {}.numel())", "{}.contiguous()", "{}.flatten()[:, None]", "{}.split([1, len({}) - 1])[1]",
    "{} * 2", "{}.clone()", "{}.flip(0)", "{}.float()", "{}.sum(0, keepdim=True)",
]  # fmt: skip
WRITES = [
    "{}.add_(1)", "{}.neg_()", "{}[:1] = 5", "{}[{} > 3] = -2", "{}.add_(OTHER.sum() % 7)", "{}.copy_({}.flip(1))",
    "{}[:, -1:] *= 2", "{}.masked_fill_({} < 0, 4)", "{}.index_fill_(0, torch.arange(len({}))[::2], 9)",
]  # fmt: skip
ARGUMENTS = [
    lambda m, n: (m, n), lambda m, n: (m.T, n[1:, ::2]), lambda m, n: (m[:-1], m[1:]), lambda m, n: (m, m.T),
    lambda m, n: (m[:, ::2], m[::2]), lambda m, n: (m[:1], n[:, :1]),
]  # fmt: skip


def random_writer(seed):
    draw, names, lines = random.Random(seed), ["x", "y"], []
    for _ in range(8):
        name = draw.choice(names)
        if draw.random() < 0.55:
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {draw.choice(VIEWS).replace('{}', name)}")
        else:
            lines.append(draw.choice(WRITES).replace("{}", name).replace("OTHER", draw.choice(names)))
    return "\n    ".join(["def function(x, y):", *lines, f"return {', '.join(names)}"])


@pytest.mark.parametrize(
    "seed", [seed if seed < 8 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(150)]
)
def test_random_views_and_writes_on_arguments_that_may_overlap(seed):
    exec(source := random_writer(seed), scope := {"torch": torch})
    function, draw = scope["function"], random.Random(seed)
    fast = anyshape.compile(function, max_programs=64)
    for arguments in draw.sample(ARGUMENTS, 3):
        theirs = [torch.randint(-5, 9, (draw.randint(2, 6), draw.randint(2, 6))).float() for _ in range(2)]
        ours = copy.deepcopy(theirs)
        try:
            expected = function(*arguments(*theirs))
        except RuntimeError:
            with pytest.raises(RuntimeError):
                fast(*arguments(*ours))
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            actual = fast(*arguments(*ours))
        assert all("depends on strides" in str(warning.message) for warning in caught), source
        torch.testing.assert_close((actual, ours), (expected, theirs), rtol=0, atol=0, msg=source)
    assert fast.eager_calls == 0 or any(word in source for word in ("reshape", "contiguous", "flatten")), source
