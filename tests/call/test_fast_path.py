"""A warm call is taken by native code, which must turn away all that the general path would."""

import contextlib
import sys
import types

import pytest
import torch
from support import assert_close, variants_of
from torch import nn

import anyshape
from anyshape.jit import function as function_module


def scaled(x, y, shift=0, *, scale=1.0, negate=False):
    total = (x * y + shift) * scale
    return (-total if negate else total), x.shape[0] + shift, y, x is y


@pytest.fixture
def usual_calls(monkeypatch):
    calls, original = [], function_module.Arguments
    monkeypatch.setattr(function_module, "Arguments", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.fixture(scope="module")
def fast():
    return anyshape.compile(scaled, max_programs=20)


def warmed(fast):
    for _ in range(2):
        fast(torch.ones(2, 3), torch.ones(2, 3), 1, scale=2.0, negate=True)
    return fast


def test_sizes_strides_and_numbers_may_vary(fast, usual_calls):
    warmed(fast), usual_calls.clear()
    wide = torch.randn(6, 8)
    for x in wide, wide.T, wide[1:, 2:5], wide[:0], wide[:1].expand(4, 8), wide._neg_view(), wide[3:4, ::8]:
        y, shift, scale = torch.randn(x.shape), -x.shape[1], x.shape[0] / 3
        before = sys.getrefcount(x)
        assert_close(fast(x, y, shift, scale=scale, negate=True), scaled(x, y, shift, scale=scale, negate=True))
        assert sys.getrefcount(x) == before
    assert not usual_calls


X, Y = torch.randn(2, 3), torch.randn(2, 3)
OTHERS = {
    "dtype": lambda f: f(X.int(), Y, 1, scale=2.0, negate=True),
    "rank": lambda f: f(X[0], Y, 1, scale=2.0, negate=True),
    "broadcast": lambda f: f(X[:1], Y, 1, scale=2.0, negate=True),
    "one tensor twice": lambda f: f(X, X, 1, scale=2.0, negate=True),
    "constant": lambda f: f(X, Y, 1, scale=2.0, negate=False),
    "float for int": lambda f: f(X, Y, 1.5, scale=2.0, negate=True),
    "huge int": lambda f: f(X * 0, Y, 2**63, scale=2.0, negate=True)[1],
    "keywords": lambda f: f(X, Y, 1, negate=2.0, scale=True),
    "fewer": lambda f: f(X, Y, 1, scale=2.0),
    "gradient": lambda f: f(X.clone().requires_grad_(), Y, 1, scale=2.0, negate=True)[0].requires_grad,
}


@pytest.mark.parametrize("call", OTHERS.values(), ids=OTHERS)
def test_other_arguments_are_not_mistaken_for_these(fast, call):
    assert_close(call(warmed(fast)), call(scaled))


@pytest.mark.parametrize("x", [X.to_sparse(), X.to("meta")], ids=["sparse", "meta"])
def test_what_cannot_be_compiled_is_turned_away(x):
    with pytest.raises(anyshape.UnsupportedError):
        warmed(anyshape.compile(scaled, strict=True))(x, Y, 1, scale=2.0, negate=True)
    with pytest.raises(RuntimeError) as expected:
        scaled(x, Y, 1, scale=2.0, negate=True)
    with pytest.warns(RuntimeWarning, match="uncompiled"), pytest.raises(RuntimeError) as caught:
        warmed(anyshape.compile(scaled))(x, Y, 1, scale=2.0, negate=True)
    assert str(caught.value) == str(expected.value)


def test_nested_arguments_are_read_by_their_structure(usual_calls):
    def function(pair, options):
        return sum(x * (at + 1) for at, x in enumerate([*pair[1], *options.values()])) + pair[0], pair[1][0]

    fast = anyshape.compile(function)
    others = [
        ((1, [X, Y, 2]), {"a": 2.0, "b": 3}),
        ((1, [X, X]), {"a": 2.0, "b": 3}),
        ((1, [X, Y]), {"b": 3, "a": 2.0}),
    ]
    for other in others:
        for turn in range(3):
            usual_calls.clear()
            args = (turn, [X + turn, Y]), {"a": turn / 2, "b": -turn}
            assert_close(fast(*args), function(*args))
        assert not usual_calls
        assert_close(fast(*other), function(*other))


def test_a_record_is_read_with_its_numbers_in_order(usual_calls):
    def function(first, state, last):
        state.count, state.parts[1] = state.count + first, state.parts[1] * last + state.parts[0][0]
        return state.parts[1] - state.count

    fast = anyshape.compile(function)
    ours, theirs = (types.SimpleNamespace(count=5, device=None, parts=[(7,), X]) for _ in range(2))
    for turn in range(5):
        usual_calls.clear()
        ours.device = theirs.device = torch.device("cpu")
        assert_close([fast(turn, ours, 2 - turn), vars(ours)], [function(turn, theirs, 2 - turn), vars(theirs)])
    assert not usual_calls


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_each_mode_is_followed_between_warm_calls():
    def function(x):
        return x @ x.T, torch.ones(2), torch.is_grad_enabled()

    fast, halves = anyshape.compile(function), [torch.autocast("cpu", x) for x in (torch.bfloat16, torch.float16)]
    for mode in contextlib.nullcontext(), torch.no_grad(), *halves, default_dtype(torch.float64):
        with mode:
            assert_close([fast(X) for _ in range(3)], [function(X)] * 3)
        assert_close(fast(X), function(X))
    strict = anyshape.compile(function, strict=True)
    for _ in range(3):
        strict(X)
    with torch.autograd.forward_ad.dual_level():
        with pytest.raises(anyshape.UnsupportedError, match="forward-mode"):
            strict(X)
        with pytest.warns(RuntimeWarning, match="forward-mode"):
            assert_close(fast(X), function(X))
    with torch.device("meta"):
        with pytest.raises(anyshape.UnsupportedError, match="meta"):
            strict(X)
        product, ones, _ = fast(X)
    assert_close(product, X @ X.T)
    assert ones.is_meta and fast.eager_calls == 2


def test_programs_share_what_they_prepare_until_it_changes():
    def prepared(fast):
        held = filter(None, (variant.runner.entry.binding.prepacked for variant in variants_of(fast)))
        return {id(array) for one in held for array in one.results.values()}

    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    fast, inputs = anyshape.compile(model), [torch.randn(2, 40), torch.randn(2, 3, 40), torch.randn(1, 2, 3, 40)]
    changes = [lambda: None, lambda: model[0].weight[3, 5].add_(5), lambda: model[2].weight.data.mul_(2)]
    with torch.no_grad():
        for count, change in enumerate(changes, 1):  # Each change is first met by a new program.
            change()
            for x in reversed(inputs[:count]):
                assert_close(fast(x), model(x))
                assert len(prepared(fast)) == 2
        changes[2]()
        for x in inputs:
            assert_close(fast(x), model(x))
            assert len(prepared(fast)) == 2
