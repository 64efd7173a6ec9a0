"""Functions and weak references that the code makes, and objects with finalizers that it drops."""

import collections
import functools
import gc
import time
import types
import weakref

import pytest
import torch
from behaviour.comparing import like_eager

import anyshape

X = torch.ones(2)


class Box:
    def __init__(self, value=None):
        self.value = value

    def get(self):
        return self.value


def scale(x, by=2):
    return x * by


def counter(x):
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return types.SimpleNamespace(step=step, peek=lambda: count * x)


def decorated(x):
    length = len(x)

    @functools.wraps(scale)
    def wrapper(y=x + 1, *, rows=length):
        return scale(y) * rows

    wrapper.calls = []
    return wrapper


MAKERS = [
    lambda x: lambda: 1,
    lambda x: lambda: x + 1,
    lambda x: functools.partial(scale, 3, by=4),
    lambda x: functools.partial(scale, x + 1),
    lambda x: lambda log=[]: log.append(1) or len(log),
    decorated,
]


@pytest.mark.parametrize("make", MAKERS)
def test_each_call_makes_its_own_function(make):
    def observed(function):
        made = [function(torch.ones(rows)) for rows in (2, 3, 4)]
        made[1].mark = 1
        answers = [torch.as_tensor(one()).tolist() for one in made * 2]
        return answers, made[1] is made[2], vars(made[2]), getattr(made[2], "__qualname__", None)

    assert observed(anyshape.compile(make, strict=True)) == observed(make)


@like_eager
def test_new_functions_share_the_cells_that_eagers_do(compile):
    first, second = map(compile(counter), (X, X + 1))
    outer = 1
    read = compile(lambda x: lambda: outer)(X)
    outer = 2
    return first.step(), first.step(), second.step(), first.peek(), second.peek(), read()


@like_eager
def test_stored_functions_keys_and_factories_are_new(compile):
    log, table, text = [], {}, type("Text", (str,), {})

    def store(x):
        log.append(lambda: 1)
        return Box(x + 1).get, collections.defaultdict(lambda: x * 2), text("a")

    keep = compile(lambda x: table.setdefault(Box(), 1) * x)
    results = [(*compile_once(x), keep(x)) for compile_once in [compile(store)] for x in (X, X + 1, X + 2)]
    results[1][2].mark = 1
    return len(set(log)), len(table), [(get(), made["a"], name, vars(name)) for get, made, name, _ in results]


@like_eager
def test_a_store_through_a_new_object_reaches_the_state(compile):
    class Shared:
        def __init__(self):
            self.__dict__ = attributes

        def bump(self):
            self.count = self.count + 1
            return self.count

    attributes = {"count": 0}
    fast = compile(lambda x: x * Shared().bump())
    return [fast(X) for _ in range(3)], attributes


def test_a_file_cannot_hold_a_function(tmp_path):
    (fast := anyshape.compile(lambda x: (x, lambda: 1)))(X)
    with pytest.raises(anyshape.UnsupportedError, match=r"the result\[1\] is a function"):
        anyshape.save(fast, tmp_path / "file")


@like_eager
def test_a_callback_fires_once_for_each_object(compile):
    fired, references, seen = [], [], []

    def watch(made):
        references.append(weakref.ref(made, lambda _: fired.append(1)))
        return made

    def by_itself(x):
        made = Box(x + 1)
        made.reference = weakref.ref(made, fired.append)
        return made

    def by_proxy(x):
        references.append(weakref.proxy(made := Box(x + 1), lambda _: fired.append(1)))
        return made

    def by_finalize(x):
        weakref.finalize(made := Box(x + 1), fired.append, 1)
        return made

    def abandoned(x):
        made = watch(Box(x))
        time.time()
        return made

    others = lambda x: watch(Box(x + 1)), lambda x: watch(x + 1), lambda x: watch(Box(x + 1)).value
    for function in by_itself, by_proxy, by_finalize, abandoned, *others:
        fast = compile(function)
        for _ in range(3):
            result = fast(X)
            seen.append(len(fired))
            del result
            seen.append(len(fired))
    gc.collect()
    return seen, len(fired)


@like_eager
def test_a_weak_container_loses_what_the_code_made(compile):
    values, keys, members, seen = weakref.WeakValueDictionary(), weakref.WeakKeyDictionary(), weakref.WeakSet(), []
    for put in lambda box: values.__setitem__(len(values), box), lambda box: keys.setdefault(box, 1), members.add:
        fast = compile(lambda x, put=put: (box := Box(x + 1), put(box))[0])
        kept = [fast(X) for _ in range(3)]
        seen.append((len(values), len(keys), len(members)))
        kept.clear()
        seen.append((len(values), len(keys), len(members)))
    return seen


@like_eager
def test_what_the_code_drops_is_finalized_in_that_call(compile):
    deaths, seen, state = [], [], Box()
    closing = type("Closing", (), {"__del__": lambda _: deaths.append(1)})

    def finalized():
        weakref.finalize(made := Box(), deaths.append, 1)
        return made

    def drop(x):
        state.value = None
        return x + 1

    for make in closing, finalized, lambda: [closing()], lambda: Box({"file": closing()}):
        fast = compile(drop)
        for _ in range(3):
            state.value = make()
            seen.append((fast(X), len(deaths)))
    return seen


@like_eager
def test_what_the_caller_replaces_is_finalized_at_once(compile):
    deaths, seen = [], []
    closing = type("Closing", (Box,), {"__del__": lambda _: deaths.append(1)})
    state, listed, cell = Box(closing(1)), [closing(1)], closing(1)
    fast = compile(lambda x: x * state.value.get() + listed[0].value + cell.value)
    for value in 2, 3:
        seen.append((fast(X), fast(X)))
        state.value = closing(value)
        seen.append((len(deaths), fast(X)))
        listed[0] = closing(value)
        seen.append((len(deaths), fast(X)))
        cell = closing(value)
        seen.append(len(deaths))
    return seen
