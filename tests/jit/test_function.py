"""The life of a compiled function: its programs, its errors, its threads and its end."""

import copy
import gc
import inspect
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, assert_gives_eagers_result, raises_saying
from torch import nn

import anyshape


@anyshape.compile(max_programs=2)
def decorated(x, shift=1):
    """Shifts."""
    return x + shift


def test_a_decorated_function_keeps_its_name_and_signature():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Shifts.")
    assert str(inspect.signature(decorated)) == "(x, shift=1)"
    assert_close(decorated(torch.ones(2)), torch.full((2,), 2.0))


def test_a_compiled_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_close(pickle.loads(pickle.dumps(anyshape.compile(torch.neg)))(torch.ones(2)), -torch.ones(2))


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.randn(())

    @anyshape.compile
    def forward(self, x):
        return x * self.factor


def test_a_decorated_method_reads_its_own_instance():
    first, x = Scaler(), torch.randn(3)
    for scaler in first, Scaler(), copy.deepcopy(first), first:
        scaler.factor += 1
        assert_close(scaler(x), x * scaler.factor)
    assert len(Scaler.forward.programs) == 1


@pytest.mark.parametrize("arguments", [{"max_programs": 0}, {"max_programs": 1.5}, {"max_programs": True}])
def test_max_programs_must_be_a_count(arguments):
    with raises_saying(anyshape.Error, "max_programs"):
        anyshape.compile(torch.relu, **arguments)


def test_only_callables_compile():
    with pytest.raises(TypeError, match="a module or a function, not str"):
        anyshape.compile("model")


def test_calls_beyond_max_programs_run_uncompiled_with_one_warning():
    fast = anyshape.compile(lambda x: x + 1, max_programs=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rank in 1, 2, 3, 4, 1:
            assert_close(fast(torch.zeros([2] * rank)), torch.ones([2] * rank))
    assert (len(fast.programs), fast.eager_calls) == (2, 2)
    assert [("max_programs" in str(warning.message), warning.filename) for warning in caught] == [(True, __file__)]
    fast.reset()
    assert (fast.programs, fast.eager_calls) == ([], 0)


def test_traces_are_capped_even_when_they_share_a_program():
    fast = anyshape.compile(lambda x: x + 1 if range(len(x)) else x, max_programs=1)
    with pytest.warns(RuntimeWarning, match="traced 4 times.*guard"):
        for length in range(1, 7):
            assert_close(fast(torch.zeros(length)), torch.ones(length))
    assert fast.eager_calls == 2


def test_an_operator_that_cannot_be_compiled_is_named_with_the_users_line():
    def function(x):
        return x.as_strided((2,), (1,))

    with pytest.raises(anyshape.UnsupportedError) as caught:
        anyshape.compile(function, strict=True)(torch.ones(2))
    message = str(caught.value)
    assert message.startswith(f"{__file__}:{function.__code__.co_firstlineno + 1}: the operator aten::as_strided")
    assert "return x.as_strided((2,), (1,))" in message
    assert_gives_eagers_result(function, torch.randn(3))


@pytest.mark.parametrize(
    ("function", "eager_calls"),
    [(lambda x: x if x.sum() > 0 else -x, 0), (lambda x: range(x.long().sum()), 0), (lambda x: x.numpy(), 1)],
    ids=["branch", "range", "numpy"],
)
def test_asking_for_data_is_refused_only_if_strict(function, eager_calls):
    with pytest.raises(anyshape.DataDependentError, match=r"test_function\.py"):
        anyshape.compile(function, strict=True)(torch.ones(2))
    assert_gives_eagers_result(function, torch.ones(2), eager_calls=eager_calls)


def test_a_warm_call_is_one_native_call_and_no_pytorch_operator(monkeypatch):
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))))
    fast, x, native_calls = anyshape.compile(model), torch.randn(7, 8), []
    make_call = anyshape.runtime.executable.Executable.call
    with torch.no_grad():
        fast(torch.randn(3, 8))
        monkeypatch.setattr(
            anyshape.runtime.executable.Executable, "call", lambda *args: native_calls.append(1) or make_call(*args)
        )
        with torch.autograd.profiler.profile() as ours:
            result = fast(x)
        with torch.autograd.profiler.profile() as eager:
            expected = model(x)
    assert_close(result, expected)
    assert len(native_calls) == 1
    assert [event.name for event in ours.function_events] == []
    assert len(eager.function_events) >= 15


def test_threads_may_compile_and_call_at_once():
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
    fast, start = anyshape.compile(model), threading.Barrier(4)

    def work(thread):
        own = anyshape.compile(lambda x: x[: min(len(x), 5)] * thread)
        start.wait()
        for call in range(40):
            x = torch.randn(1 + 7 * thread + call, 16)
            with torch.no_grad():
                assert_close([fast(x), own(x)], [model(x), x[:5] * thread])
        return len(own.programs), own.eager_calls

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(1, 0)] * 4
    assert (len(fast.programs), fast.eager_calls) == (1, 0)
    assert "min" not in globals()


def test_recursion_and_inner_compiled_functions_are_part_of_one_program():
    double = anyshape.compile(lambda x: x * 2)

    @anyshape.compile
    def shrink(x):
        return double(x) if x.ndim == 1 else shrink(x.sum(0))

    for _ in range(3):  # From its second call on, it takes a shortcut.
        assert double(torch.ones(2)).tolist() == [2, 2]
    for shape in (2, 3, 4), (5, 1, 2):
        assert_close(shrink(x := torch.randn(shape)), x.sum((0, 1)) * 2)
    assert len(shrink.programs) == len(double.programs) == 1


def test_a_function_from_torch_compile_is_traced_like_any_other():
    inner = torch.compile(lambda x: x.sin() + 1, backend="eager")
    inner(torch.ones(3))
    fast = anyshape.compile(lambda x: inner(x) * 2)
    for length in 3, 5:
        assert_close(fast(x := torch.randn(length)), (x.sin() + 1) * 2)
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_dropped_model_is_collected():
    model = nn.Linear(4, 4)
    fast = anyshape.compile(model)
    result = fast(torch.ones(2, 4)).detach()
    anyshape.compile(lambda module, x: module(x))(fast, result)
    expected = model(torch.ones(2, 4)).detach()
    references = list(map(weakref.ref, [model, model.weight, fast, fast.programs[0]]))
    del model, fast
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert_close(result, expected)


def test_a_function_keeps_no_argument_result_or_replaced_weight():
    weights = [torch.ones(2)]
    fast, x = anyshape.compile(lambda x: x * weights[0]), torch.ones(2)
    references = [weakref.ref(x), weakref.ref(fast(x)), weakref.ref(weights[0])]
    weights[0] = x = torch.zeros(2)
    fast(x)
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    references = [weakref.ref(fast), weakref.ref(fast.programs[0])]
    del fast
    gc.collect()
    assert [reference() for reference in references] == [None] * 2


def test_anyshape_and_numpy_need_neither_torch_nor_transformers(run_python):
    code = """
import sys, numpy, anyshape
print(anyshape.compile(lambda x: x + 1)(numpy.ones(1)), {"torch", "transformers"} & sys.modules.keys())
"""
    assert run_python(code) == "[2.] set()"


def test_compiling_imports_neither_dynamo_nor_sympy(run_python):
    code = """
import sys, anyshape, torch
anyshape.compile(lambda x: (x @ x.T * x.shape[1] ** -0.5).softmax(-1))(torch.ones(2, 4))
print({"torch._dynamo", "sympy"} & sys.modules.keys())
"""
    assert run_python(code) == "set()"
