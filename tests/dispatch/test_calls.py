import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import anyshape
from anyshape.dispatch import find_operator
from anyshape.dispatch.binding import BindingError
from anyshape.errors import SchemaError

X = anyshape.tensor([1.0, 2.0])


def recorded(op):
    calls = []
    op.register("CompositeExplicitAutograd", lambda *arguments: calls.append(arguments))
    return calls


def test_every_way_of_calling_reaches_the_kernel_with_the_same_values(define):
    op = define("t::f(Tensor x, int[2] k=1, float? e=None, *, Scalar a=2) -> ()")
    calls = recorded(op)
    op(X)
    op(X, 1, None)
    op(a=np.int8(2), k=[1, 1], x=X)
    op.call(X, (1, 1))
    op.call_bound([X, 1, None, 2])
    op.call_boxed([X, [1, 1], None, 2])
    op.call_boxed([X])
    assert [(x is X, *map(repr, rest)) for x, *rest in calls] == [(True, "(1, 1)", "None", "2")] * 7


@pytest.mark.parametrize(
    ("kind", "given", "received"),
    [
        ("int", np.int32(3), 3),
        ("float", 3, 3.0),
        ("float", np.float64(0.5), 0.5),
        ("bool", np.True_, True),
        ("Scalar", True, True),
        ("Scalar?", np.float32(2), 2.0),
        ("float[]", [1, 2.0], (1.0, 2.0)),
        ("ScalarType", np.float16, anyshape.float16),
    ],
)
def test_a_kernel_gets_plain_python_values(define, kind, given, received):
    op = define(f"t::f({kind} v) -> ()")
    calls = recorded(op)
    op(given)
    assert repr(calls) == repr([(received,)])


def test_a_lone_list_of_sizes_may_be_spread(define):
    op = define("t::f(Tensor x, SymInt[] size, *, bool b=False) -> ()")
    calls = recorded(op)
    op(X, 2, 3)
    op(X, [2, 3])
    op(X, 2)
    op(X, 2, 3, b=True)
    assert [call[1:] for call in calls] == [((2, 3), False), ((2, 3), False), ((2,), False), ((2, 3), True)]


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {"k": 1}, "`x` is missing"),
        ((X, 1, [1]), {}, "`k` is missing"),
        ((X, 1, [1], 1), {}, "takes 3 positional arguments, but 4 were given"),
        ((X, 1), {"n": 1, "k": 1}, "`n` was given twice"),
        ((X,), {"m": 1, "k": 1}, "`m` does not exist"),
        ((1.0,), {"k": 1}, "`x` must be Tensor, not float"),
        ((torch.float32,), {"k": 1}, "`x` must be Tensor, not torch.dtype"),
        ((X, True), {"k": 1}, "`n` must be int, not bool"),
        ((X, None), {"k": 1}, "`n` must be int, not None"),
        ((X, 1, [1, 2.0]), {"k": 1}, "`d` must be int[], not list of int, float"),
        ((X,), {"k": "1"}, "`k` must be Scalar, not str"),
    ],
)
def test_a_call_that_does_not_fit_names_the_operator_the_cause_and_the_line(define, args, kwargs, cause):
    op = define("t::f(Tensor x, int n=1, int[] d=[], *, Scalar k) -> ()")
    with pytest.raises(BindingError, match=f"t::f: .*{re.escape(cause)}") as error:
        op(*args, **kwargs)
    assert error.value.at.file == __file__


def test_numbers_stand_for_tensors_only_where_the_definition_says_so(define):
    op = define("t::f(Tensor x, Tensor y) -> str", numbers_as_tensors=True)
    op.register("CPU", lambda x, y: f"{type(x).__name__} {type(y).__name__}")
    assert (op(2, X), op(np.ones(1), np.float32(1))) == ("int Tensor", "Tensor float")


@pytest.mark.parametrize(("returns", "result", "pushed"), [("()", None, []), ("int[]", [1, 2], [[1, 2]]),
                         ("(int, int)", (1, 2), [1, 2]), ("int?", None, [None])])  # fmt: skip
def test_a_boxed_call_replaces_only_its_arguments_by_its_results(define, returns, result, pushed):
    for name, arguments, given in (("f", "Tensor x, *, int n=1", [X, 5]), ("g", "", [])):
        op = define(f"t::{name}({arguments}) -> {returns}")
        op.register("CompositeExplicitAutograd", lambda *arguments: result)
        stack = ["below", *given]
        op.call_boxed(stack)
        assert stack == ["below", *pushed]


def test_a_boxed_call_that_fails_leaves_the_stack_alone(define):
    op = define("t::f(int m, int n) -> int")
    for stack, cause in (([1], "`n` is missing"), ([1, "2"], "`n` must be int")):
        before = list(stack)
        with pytest.raises(BindingError, match=cause):
            op.call_boxed(stack)
        assert stack == before
    with pytest.raises(BindingError, match="takes 2 arguments, but 1"):
        op.call_bound([1])


def test_argument_names_and_defaults_are_only_data(define):
    op = define('t::f(int self, int from, int keys, int value1, int args=4, str kwargs="{values}\\n1/0") -> ()')
    calls = recorded(op)
    op(**{"value1": 3, "keys": 2, "from": 1, "self": 0})
    assert calls == [(0, 1, 2, 3, 4, "{values}\n1/0")]


def test_a_name_is_taken_until_its_operator_is_undefined(define):
    old = define("t::f(int n) -> ()")
    assert define("t::f.other(int n) -> ()") is find_operator("t::f.other")
    with pytest.raises(SchemaError, match=r"t::f is already defined, as t::f\(int n\)"):
        define("t::f() -> ()")
    with pytest.raises(SchemaError, match="anyshape::add is already defined"):
        define("anyshape::add() -> ()")
    old.undefine()
    assert find_operator("t::f") is None
    new = define("t::f() -> ()")
    old.undefine()
    assert find_operator("t::f") is new


def test_an_operator_is_copied_and_pickled_by_name():
    assert copy.deepcopy(anyshape.add) is pickle.loads(pickle.dumps(anyshape.add)) is anyshape.add


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "dispatch.md").read_text()
    scope = {}
    exec(page.partition("```python\n")[2].partition("```")[0], scope)
    assert not scope["scale"].has_kernel("CPU")
