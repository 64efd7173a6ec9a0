"""NumPy's handling of errors, arrays' flags, and the exception that the caller is handling."""

import contextlib
import sys
import traceback

import numpy as np
import pytest
import torch
from behaviour.comparing import like_eager

import anyshape


def outcome(function, *args):
    try:
        return function(*args)
    except (FloatingPointError, ValueError) as error:
        return type(error).__name__


@like_eager
def test_numpys_errors_are_reported_as_the_caller_has_set(compile):
    zeros, seen = np.zeros(2), []
    functions = lambda x: 1 / x, lambda x: np.log(x), lambda x: x + np.float64(1) / 0, lambda x: (x + 1e300).astype("f")
    for fast, given in *((compile(x), zeros) for x in functions), (compile(lambda x: zeros + 1 / x), np.float64(0)):
        seen.extend(fast(given) for _ in range(3))
        with np.errstate(all="raise"):
            seen.append(outcome(fast, given))
        with np.errstate(all="call", call=lambda kind, _: seen.append(kind)):
            fast(given), fast(given)
        seen.append(fast(given))
    return seen


@like_eager
def test_numpys_errors_are_reported_as_the_code_has_set(compile):
    def checked(x):
        try:
            with np.errstate(divide="raise"):
                return 1 / x
        except FloatingPointError:
            return x - 1

    def setting(x):
        np.seterr(divide="raise")
        return x + 1

    fast, sets, seen = compile(checked), compile(setting), []
    for _ in range(3):
        with np.errstate():
            seen += sets(np.ones(2)), np.geterr()
    return seen, [fast(np.full(2, x)) for x in (1.0, 2.0, 0.0, 1.0)], np.geterr()


def test_ignoring_numpys_errors_costs_no_trace():
    fast = anyshape.compile(lambda x: 1 / x, strict=True)
    for action in ["ignore", "warn"] * 4:
        with np.errstate(all=action):
            assert fast(np.ones(2)).tolist() == [1, 1]
    assert len(fast._family.history.traces) == 1


@like_eager
def test_the_callers_exception_shows(compile):
    seen, x = [], torch.ones(2)

    def context():
        try:
            return {}["missing"]
        except KeyError as error:
            return error.__context__

    for ask in lambda: sys.exc_info()[0], sys.exception, traceback.format_exc, context:
        fast = compile(lambda x, ask=ask: x * len(str(ask()).splitlines()[-1]))
        for error in None, None, KeyError("a"), ValueError("other"), None:
            try:
                if error:
                    raise error
                seen.append(fast(x))
            except Exception:
                seen.append(fast(x))
    return seen


def test_an_exit_stack_compiles_inside_a_handler():
    def stacked(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            return x + 1

    try:
        raise MemoryError
    except MemoryError:
        assert anyshape.compile(stacked, strict=True)(torch.ones(())) == 2


@like_eager
def test_the_flags_of_an_array_in_the_state(compile):
    table, x = np.ones(2), np.ones(2)
    reads, freezes = compile(lambda x: x * table.flags.writeable), compile(lambda x: (table.setflags(write=False), x))
    seen = []
    for _ in range(3):
        table.flags.writeable = True
        seen += reads(x), freezes(x), table.flags.writeable, reads(x)
    return seen


@like_eager
def test_a_read_only_argument_stops_the_code_where_it_writes(compile):
    log, frozen = [], np.ones(2)
    frozen.flags.writeable = False

    def add(first, second):
        first += 1
        log.append("before")
        second += 1
        log.append("after")

    fast, first = compile(add), np.ones(2)
    return [outcome(fast, first, second) for second in (frozen, np.ones(2), frozen, np.ones(2))], first, log


def frozen_constant(x):
    (made := np.arange(3)).flags.writeable = False
    return made


@pytest.mark.parametrize("function", [frozen_constant, lambda x: x[1:], lambda x: np.broadcast_to(x, (2, 3))])
def test_a_result_is_read_only_where_eagers_is(function):
    fast, frozen = anyshape.compile(function), np.ones(3)
    frozen.flags.writeable = False
    for x in np.ones(3), frozen, np.ones(3), frozen:
        assert fast(x).flags.writeable == function(x).flags.writeable
