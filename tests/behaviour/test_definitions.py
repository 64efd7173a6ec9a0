"""Classes, functions and finalizers that the code makes or reads, and state that C code uses without a call."""

import abc
import collections
import dataclasses
import decimal
import functools
import gc
import inspect
import time
import types
import typing

import numpy as np
import pytest
import torch
from behaviour.comparing import like_eager
from torch import nn

import anyshape

X = torch.ones(2)


def around(fast, change):
    before = fast(X), fast(X)
    change()
    return before, fast(X)


@like_eager
def test_each_call_makes_its_own_class_or_module(compile):
    def by_statement(x):
        class Made:
            items = [x * 2]  # noqa: RUF012

        return Made

    def by_call(x):
        return type("Made", (), {"items": [x * 2]})

    def module(x):
        (made := types.ModuleType("made")).items = [x * 2]
        return made

    def function(x):
        (made := lambda: None).items = [x * 2]
        return made

    def number(x):
        (made := counted(3)).items = [x * 2]
        return made

    seen, counted = [], type("Counted", (int,), {})
    for make in by_statement, by_call, module, function, number, lambda x: by_call(x)():
        first, second, third = map(compile(make), (X, X + 1, X + 2))
        seen.append((first.items, second.items, third.items, second is third, type(second) is type(third)))
    return seen


def test_a_class_that_is_made_once_does_not_stop_compiling():
    class Lazy:
        @functools.cached_property
        def kind(self):
            return type("Made", (), {"scale": 2})

    lazy = Lazy()
    fast = anyshape.compile(lambda x: x * lazy.kind.scale)
    assert ([fast(X).tolist() for _ in range(3)], fast.eager_calls) == ([[2, 2]] * 3, 1)


@like_eager
def test_a_finalizer_runs_once_for_each_object(compile):
    deaths = []

    class Bare:
        def __del__(self):
            deaths.append(type(self).__name__)

    @dataclasses.dataclass
    class Record(Bare):
        value: torch.Tensor

    def bare(x):
        (made := Bare()).value = x + 1
        return made

    def abandoned(x):
        made = Record(x)
        time.time()
        return made

    for function in bare, abandoned, lambda x: Record(x + 1), lambda x: Record(x + 1).value:
        fast = compile(function)
        fast(X), fast(X)
    compile(lambda record: record.value + 1)(Record(X))
    gc.collect()
    return deaths


def test_a_modules_finalizer_waits_for_the_module_itself():
    deaths = []
    model = type("Closing", (nn.Identity,), {"__del__": lambda _: deaths.append(1)})()
    anyshape.compile(model)(X)
    assert not deaths
    del model
    assert deaths == [1]


@like_eager
def test_an_array_that_torch_cannot_hold_reaches_a_module(compile):
    class Counting(nn.Module):
        def forward(self, x, names):
            return x * len(names)

    fast = compile(Counting())
    return [fast(X, np.array(items)) for items in ([None, 1], ["a"], [np.datetime64(0, "s")] * 3, [np.longdouble(1)])]


@pytest.mark.parametrize("now", [lambda: np.datetime64("now"), lambda: np.array("today", "datetime64[D]")])
def test_numpys_clock_is_read_at_each_call(now):
    fast = anyshape.compile(lambda x: (x + 1, str(now())))
    with pytest.warns(RuntimeWarning, match="clock"):
        fast(X), fast(X)
    assert fast.eager_calls == 2


@like_eager
def test_a_later_registration_shows(compile):
    class Thing:
        pass

    def by_dispatch(base):
        dispatch = functools.singledispatch(lambda _: 0)
        dispatch.register(base, lambda _: 1)
        return lambda: dispatch(thing)

    thing, seen = Thing(), []
    for ask in lambda base: lambda: isinstance(thing, base), lambda base: lambda: issubclass(Thing, base), by_dispatch:
        asked = ask(base := abc.ABCMeta("Base", (), {}))
        seen.append(around(compile(lambda x, asked=asked: x + asked()), functools.partial(base.register, Thing)))
    return seen


def test_another_registration_costs_no_trace():
    base = abc.ABCMeta("Base", (), {})
    fast = anyshape.compile(lambda x: x + isinstance(x, base))
    around(fast, lambda: base.register(str))
    assert (len(fast._family.history.traces), fast.eager_calls) == (1, 0)


@like_eager
def test_an_attribute_that_a_protocol_asks_for_shows(compile):
    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        some_scale: float

    thing = type("Thing", (), {})()
    return around(compile(lambda x: x + isinstance(thing, Scaled)), lambda: setattr(thing, "some_scale", 1.0))


@like_eager
def test_a_change_to_a_definition_shows(compile):
    def function(a=1):
        pass

    first, second = type("First", (), {}), type("Second", (), {})
    kind, error = type("Kind", (first,), {}), ValueError(1)
    instance, counts = kind(), collections.defaultdict(lambda: 1)
    cases = [
        (lambda: len(function.__name__), function, "__name__", "f"),
        (lambda: len(function.__qualname__), function, "__qualname__", "f"),
        (lambda: function.__defaults__[0], function, "__defaults__", (2,)),
        (lambda: inspect.signature(function).parameters["a"].default, function, "__defaults__", (3,)),
        (lambda: len(kind.__name__), kind, "__name__", "K"),
        (lambda: issubclass(kind, second), kind, "__bases__", (second,)),
        (lambda: bool(instance), kind, "__bool__", lambda _: False),
        (lambda: error.args[0], error, "args", (5,)),
        (lambda: (counts["a"], counts.clear())[0], counts, "default_factory", lambda: 7),
    ]
    return [
        around(compile(lambda x, read=read: x + read()), functools.partial(setattr, *rest)) for read, *rest in cases
    ]


@like_eager
def test_the_context_of_decimal_is_followed(compile):
    with decimal.localcontext(decimal.Context(prec=5)) as context:
        fast = compile(lambda x: x * len(str(decimal.Decimal(1) / 3)))
        shorter = around(fast, lambda: setattr(context, "prec", 2))
        return shorter, around(fast, context.clear_flags), context.flags[decimal.Inexact]
