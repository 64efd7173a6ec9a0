"""Runs cases that are written one to a line: statements between semicolons, and then the expression to compare."""

import copy
import re
import warnings
from contextlib import nullcontext

import pytest
import torch
from support import assert_close, runs_in_python

import anyshape

# The first has no equal sizes and no 1, as most first calls do.
NOT_EMPTY = [(3, 5), (1, 1), (1, 7), (2, 1), (4, 4), (2, 19)]
ANY_SIZE = [*NOT_EMPTY, (0, 3), (2, 0)]


def function_of(cases, names, namespace):
    """Takes the named arguments, and gives each case's result by its text."""
    source = [f"def cases({', '.join(names)}):", "    results = {}"]
    for case in cases:
        *statements, result = case.split("; ")
        source += [f"    {line}" for line in (*statements, f"results[{case!r}] = {result}")]
    scope = {**namespace, "__name__": "cases"}
    exec("\n".join([*source, "    return results"]), scope)
    return scope["cases"]


def assert_cases_match(cases, make_inputs, namespace, sizes, programs=1, native=True):
    function = function_of(cases, make_inputs(*sizes[0]), namespace)
    fast = anyshape.compile(function)
    for size in sizes:
        inputs = make_inputs(*size)
        with warnings.catch_warnings(action="ignore"):  # Of empty means and divisions by zero.
            actual, expected = fast(**inputs), function(**inputs)
        for case in cases:
            try:
                assert_close(actual[case], expected[case])
            except AssertionError as error:
                error.add_note(f"in `{case}` at the sizes {size}")
                raise
    assert fast.eager_calls == 0
    assert not (native and fast.fallbacks), fast.fallbacks
    assert programs is None or len(fast.programs) == programs


def assert_both_raise(case, inputs, namespace):
    """Our error can be caught as the built-in error that the library raises."""
    function = function_of([case], inputs, namespace)
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError, OverflowError)) as eager:
        function(**inputs)
    kind = next(kind for kind in eager.type.__mro__ if kind.__module__ == "builtins")
    for strict in True, False:  # Without `strict`, the error may be the library's own.
        with pytest.raises(RuntimeError if kind is NotImplementedError else kind) as ours:
            anyshape.compile(function, strict=strict)(**inputs)
        assert not isinstance(ours.value, anyshape.UnsupportedError)


def assert_refused(case, name, inputs, namespace):
    """Under `strict` it is an error. Otherwise a branch on data is speculated, and anything else runs in Python."""
    function = function_of([case], inputs, namespace)
    with pytest.raises((anyshape.UnsupportedError, anyshape.DataDependentError)) as raised:
        anyshape.compile(function, strict=True)(**inputs)
    assert name in raised.value.cause
    assert raised.value.at.file == function.__code__.co_filename
    fast, is_branch = anyshape.compile(function), name == "cannot decide"
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with nullcontext() if is_branch else runs_in_python(re.escape(name)):
        actual = fast(**ours)
    assert fast.eager_calls == (not is_branch)
    torch.testing.assert_close((actual, ours), (function(**theirs), theirs), rtol=0, atol=0, equal_nan=True)
