"""Comparisons that the tests share. The oracle is always eager PyTorch or NumPy."""

import copy
import re
import warnings
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

import anyshape
from anyshape.backends.llvm import toolchain
from anyshape.jit.function import compiled_function_of

# Relative and absolute, for elements of size near one.
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def as_numpy(x):
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        if x.dtype is torch.bfloat16:
            return x.view(torch.int16).numpy().view(anyshape.bfloat16.numpy)
    return np.asarray(x.cpu() if isinstance(x, anyshape.Tensor) and x.is_cuda else x)


def relative_error(actual, expected):
    actual, expected = (as_numpy(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected):
    """The same structure, shapes and dtypes. Integers are equal, floats are close, and NaN matches NaN."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted)
    elif isinstance(expected, torch.Tensor | anyshape.Tensor | np.ndarray | np.generic):
        got, wanted = as_numpy(actual), as_numpy(expected)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if got.tobytes() == wanted.tobytes():  # NumPy's assertions take longer than most operators.
            return
        if tolerance := TOLERANCES.get(wanted.dtype.name):
            got, wanted = got.astype(float), wanted.astype(float)
            if not (np.isfinite(wanted).all() and (abs(got - wanted) <= tolerance * (1 + abs(wanted))).all()):
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)
    else:
        assert type(actual) is type(expected) and (actual == expected or repr(actual) == repr(expected) == "nan")


@contextmanager
def raises_saying(kind, pattern):
    """As `pytest.raises(kind, match=pattern)`, but without the path and the line of code that our errors quote.

    Those often hold the pattern themselves, as when a table has a function and its expected words on one line.
    """
    with pytest.raises(kind) as caught:
        yield caught
    said = "\n".join([caught.value.cause, *caught.value.because, caught.value.fix or ""])
    assert re.search(pattern, said), said


def assert_gives_eagers_result(function, *args, eager_calls=1):
    """For a call that `strict=True` refuses. It warns once if it runs in Python, and not at all if it speculates."""
    fast, ours, theirs = anyshape.compile(function), copy.deepcopy(args), copy.deepcopy(args)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fast(*ours)
    assert_close([result, ours], [function(*theirs), theirs])
    assert fast.eager_calls == sum(one.category is RuntimeWarning for one in caught) == eager_calls, caught
    return fast


def assert_matches_eager(function, calls, programs=1):
    """Compiles once, makes each call, and returns the compiled function."""
    fast = anyshape.compile(function)
    with torch.no_grad():
        for args in calls:
            assert_close(fast(*args), function(*args))
    assert (len(fast.programs), fast.eager_calls) == (programs, 0), fast.programs
    return fast


def assert_follows_eager(function, calls, programs=1, **options):
    """As `assert_matches_eager`, but it must also raise where eager does, and leave the arguments as eager does."""
    fast = anyshape.compile(function, **options)
    with torch.no_grad():
        for args in calls:
            theirs, ours = copy.deepcopy(args), copy.deepcopy(args)
            try:
                expected = function(*theirs)
            except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
                with pytest.raises(next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")):
                    fast(*ours)
                continue
            assert_close(fast(*ours), expected)
            assert_close(ours, theirs)
    assert len(fast.programs) <= programs, fast.programs
    assert (fast.fallbacks, fast.eager_calls) == ([], 0)
    return fast


@contextmanager
def runs_in_python(pattern=""):
    """Expects exactly one warning that a call runs uncompiled."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    said = [str(one.message) for one in caught if str(one.message).startswith("anyshape runs")]
    assert len(said) == 1 and re.search(pattern, said[0]), said


def variants_of(fast):
    return list(compiled_function_of(fast, "a test")._variants)


def traces_of(fast):
    """Returns how many traces have been kept for a compiled function and its parts."""
    return len(compiled_function_of(fast, "a test")._family.history.traces)


@cache
def quick_machine(target, usual_machine=toolchain._machine):
    triple = usual_machine(target).triple
    return llvm.Target.from_triple(triple).create_target_machine(target.cpu, target.features, 0, "pic", "small")
