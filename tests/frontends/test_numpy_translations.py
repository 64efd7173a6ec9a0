"""Compiled NumPy code gives what NumPy gives."""

import numpy as np
import numpy.fft  # NumPy's lazy import may warn, so under the tests' filters a trace would stop at it.
import pytest
from frontends import numpy_cases as cases
from frontends.cases import ANY_SIZE, NOT_EMPTY, assert_both_raise, assert_cases_match, assert_refused, function_of
from frontends.numpy_cases import NAMESPACE, inputs
from support import assert_close, lines

import anyshape
from anyshape.frontends.numpy.table import FUNCTIONS, METHODS, UFUNCS
from anyshape.system.cpython import without_events


@pytest.mark.parametrize("family", cases.AT_ANY_SIZE)
def test_one_program_matches_numpy_at_every_size(family):
    assert_cases_match(lines(cases.AT_ANY_SIZE[family]), inputs, NAMESPACE, ANY_SIZE)


@pytest.mark.parametrize("family", cases.WHEN_NOT_EMPTY)
def test_one_program_matches_numpy_at_every_size_above_zero(family):
    assert_cases_match(lines(cases.WHEN_NOT_EMPTY[family]), inputs, NAMESPACE, NOT_EMPTY)


def test_sizes_that_become_python_values_follow_each_call():
    assert_cases_match(cases.WITH_A_PROGRAM_FOR_EACH_SIZE, inputs, NAMESPACE, NOT_EMPTY[:3], programs=3)


@pytest.mark.parametrize("case", cases.INVALID)
def test_what_numpy_refuses_is_refused(case):
    assert_both_raise(case, inputs(3, 5), NAMESPACE)


@pytest.mark.parametrize("case", cases.REFUSED)
def test_a_missing_function_is_named_with_the_users_line(case):
    assert_refused(case, cases.REFUSED[case], inputs(3, 5), NAMESPACE)


def test_an_array_has_the_tensor_methods_that_numpy_lacks():
    def function(x):
        return x.softmax(-1).transpose(0, 1), x.var(dim=1), x.relu().sum(dim=0, keepdim=True)

    x = inputs(3, 5)["a"]
    results = anyshape.compile(function)(x)
    assert_close(results, function(anyshape.tensor(x)))
    assert all(type(result) is np.ndarray for result in results)


def test_numpy_has_its_own_factories_back_after_a_trace_that_fails():
    before = dict(vars(np))
    with pytest.raises(anyshape.UnsupportedError):
        anyshape.compile(lambda x: np.fft.fft(np.zeros(x.shape)), strict=True)(np.ones(3))
    assert all(vars(np)[name] is value for name, value in before.items())


def test_every_ufunc_and_function_has_a_case(monkeypatch):
    class Traced(Exception):
        pass

    unused = set()

    def noting(function):
        @without_events  # A trace undoes the changes that it observes.
        def noted(*args, **kwargs):
            unused.discard(function)
            return function(*args, **kwargs)

        unused.add(function)
        return noted

    for table in UFUNCS, FUNCTIONS, METHODS:
        for key, function in table.items():
            monkeypatch.setitem(table, key, noting(function))

    families = *cases.AT_ANY_SIZE.values(), *cases.WHEN_NOT_EMPTY.values()
    functions = [function_of(lines(family), inputs(3, 5), NAMESPACE) for family in families]

    def trace_all(**arguments):
        for function in functions:
            function(**arguments)
        raise Traced

    with pytest.raises(Traced):
        anyshape.compile(trace_all, strict=True)(**inputs(3, 5))
    monkeypatch.undo()
    assert [key for table in (UFUNCS, FUNCTIONS, METHODS) for key in table if table[key] in unused] == []
