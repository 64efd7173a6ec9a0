"""One call signature and one fast path serve compiled and loaded functions, of torch tensors and NumPy arrays."""

import gc
import sys
import types

import numpy as np
import pytest
import torch
from support import assert_close

import anyshape
from anyshape.call.runner import Runner


@pytest.fixture
def general_calls(monkeypatch):
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: calls.append(1) or run(*args))
    return calls


def mixed(x, pair, *rest, scale=1.0, axis=0):
    return {"sum": (x * pair["a"] + rest[0]) * scale, "rows": x.shape[0] + pair["b"], "same": x}


def call(function, x, shift=1, **more):
    return function(x, {"a": x + x, "b": shift}, x * x, scale=shift / 2, **more)


def layouts(x):
    return x, x.T, x[1:, 2:5], x[:0], x[::2, ::3], x[3:4]


@pytest.mark.parametrize("is_loaded", [False, True], ids=["compiled", "loaded"])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_a_warm_call_takes_the_fast_path(kind, is_loaded, general_calls, tmp_path):
    fast, x = anyshape.compile(mixed), kind(np.arange(48, dtype=np.float32).reshape(6, 8))
    call(fast, x)
    if is_loaded:
        anyshape.save(fast, tmp_path / "file")
        fast = anyshape.load(tmp_path / "file")
    call(fast, x), call(fast, x), general_calls.clear()
    for shift, own in enumerate(layouts(x)):
        before, result = sys.getrefcount(own), call(fast, own, shift)
        assert_close(result, call(mixed, own, shift))
        assert type(result["sum"]) is type(x) and result["same"] is own
        del result
        assert sys.getrefcount(own) == before
    assert not general_calls


@pytest.mark.parametrize("dtype", [own.numpy for own in anyshape.DType] + [np.dtype(np.longlong)], ids=str)
def test_arrays_of_each_dtype_come_back_as_ordinary_arrays(dtype, general_calls):
    fast, x = anyshape.compile(lambda x: x[::-1] * x), np.arange(3).astype(dtype)
    fast(x), fast(x), general_calls.clear()
    result = fast(x)
    del fast
    gc.collect()
    assert_close(result, x[::-1] * x)
    assert result.flags.writeable and result.flags.c_contiguous and result.flags.aligned and not general_calls


def test_the_fast_path_turns_away_arrays_that_it_would_misread(reloaded):
    x = np.arange(4, dtype=np.float32)
    unaligned = np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1)
    overlapping = np.lib.stride_tricks.as_strided(np.arange(16, dtype=np.uint8).view(np.float32), [4], [1])
    lenient, masked = anyshape.compile(lambda x: x + x), np.ma.masked_equal(x, 1)
    strict, loaded = anyshape.compile(lambda x: x + x, strict=True), reloaded(lambda x: x + x, [x])
    for fast in lenient, strict, loaded:
        for other in x.astype(">f4"), unaligned, overlapping, x[::-1]:
            fast(x), fast(x), fast(x)
            np.testing.assert_array_equal(fast(other), other + other)
    for fast in strict, loaded:
        with pytest.raises(anyshape.UnsupportedError, match="subclass"):
            fast(masked)
    with pytest.warns(RuntimeWarning, match="subclass"):
        assert lenient(masked).tolist() == (masked + masked).tolist()


def test_a_loaded_function_keeps_refusing_what_its_file_lacks(reloaded):
    x = torch.ones(2, 3)
    loaded = reloaded(mixed, (x, {"a": x + x, "b": 1}, x * x))
    for _ in range(3):
        assert_close(loaded(x, {"a": x + x, "b": 4}, x * x, axis=0), mixed(x, {"a": x + x, "b": 4}, x * x))
    with pytest.raises(anyshape.ArgumentError, match="without the argument 'axis'"):
        loaded(x, {"a": x + x, "b": 4}, x * x, axis=1)
    with torch.enable_grad(), pytest.raises(anyshape.UnsupportedError, match="saved program"):
        loaded(x, {"a": x.clone().requires_grad_(), "b": 4}, x * x, axis=0)["sum"].sum().backward()


def test_a_list_may_be_passed_ahead_of_the_stateful_argument_that_holds_it():
    def step(items, state):
        state.count += 1
        state.items[0] = state.items[0] * 2
        return items[0] + state.count

    fast = anyshape.compile(step)
    ours, theirs = (types.SimpleNamespace(count=0, items=[torch.ones(2)]) for _ in range(2))
    for _ in range(3):
        assert_close([fast(ours.items, ours), vars(ours)], [step(theirs.items, theirs), vars(theirs)])
    assert len(fast.programs) == 1


def test_a_signature_prints_its_arguments_result_guards_and_mutations(capsys):
    def step(x, state):
        state.past = torch.cat([state.past, x.mul_(2)])
        return state.past.sum(), x.shape[0] > 1 and x.shape[0]

    anyshape.set_logs("+guards")
    try:
        anyshape.compile(step)(torch.ones(2), types.SimpleNamespace(past=torch.ones(3)))
    finally:
        anyshape.set_logs()
    assert capsys.readouterr().err.rpartition("] step")[2].splitlines() == [
        "(float32[?], {past: float32[?]})",
        "  -> (float32[], x.shape[0])",
        "  where x.shape[0] >= 2",
        "  copy x <- float32[x.shape[0]]",
        "  rebind object 0['past'] <- float32[state.past.shape[0] + x.shape[0]]",
        "  append state.past <- float32[state.past.shape[0] + x.shape[0]]",
    ]
