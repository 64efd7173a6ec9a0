"""Compiled code keeps alive no more than eager code does."""

import contextlib
import gc
import time
import weakref

import numpy as np
import pytest
import torch
from behaviour.comparing import like_eager
from torch import nn

import anyshape

pytestmark = pytest.mark.filterwarnings("ignore:anyshape runs")


@contextlib.contextmanager
def no_collector():
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return self.layer(x)


class Split(Plain):
    def forward(self, x):
        time.time()
        return self.layer(x)


class Stateful(Plain):
    def forward(self, x):
        self.last = self.layer(x).detach()
        return self.last


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Custom(Plain):
    def forward(self, x):
        return Doubling.apply(self.layer(x))


class Hooked(Plain):
    """It refers to itself, so only a collection frees it."""

    def __init__(self):
        super().__init__()
        self.layer.register_forward_hook(self.doubled)

    def doubled(self, module, args, result):
        return result * 2


@torch.no_grad()
def infer(fast, *first):
    return [fast(*first, torch.ones(rows, 16)) for rows in (2, 3, 3)]


def train(fast):
    for rows in 2, 3:
        fast(torch.ones(rows, 16)).sum().backward()


def fail(fast):
    infer(fast)
    with contextlib.suppress(RuntimeError):
        fast(torch.ones(2, 5))
        pytest.fail("the call has a wrong shape")


def explain(fast):
    infer(fast)
    assert "program" in str(fast.explain())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("kind", "use"), [(Plain, infer), (Stateful, infer), (Custom, train), (Plain, fail), (Plain, explain)]
)
def test_deleting_a_model_and_its_compiled_form_frees_them_at_once(kind, use, strict):
    with no_collector():
        fast = anyshape.compile(model := kind(), strict=strict)
        use(fast)
        bindings = list(anyshape.jit.function.compiled_function_of(fast, "")._family.bindings._each.values())
        references = [weakref.ref(x) for x in (model, model.layer.weight, *bindings)]
        del fast, model, bindings
        assert [reference() for reference in references] == [None] * len(references)


@like_eager
def test_a_split_model_is_freed_at_once(compile):
    with no_collector():
        infer(fast := compile(model := Split()))
        weight = weakref.ref(model.layer.weight)
        del fast, model
        return weight() is None


@like_eager
def test_models_that_were_arguments_are_freed_at_once(compile):
    fast, seen = compile(lambda model, x: model(x)), []
    with no_collector():
        for kind in [Plain] * 10 + [Stateful]:  # A new one often has the address of the last.
            results, weight = infer(fast, model := kind()), weakref.ref(model.layer.weight)
            del model
            seen.append((results, weight() is None))
    return seen, getattr(fast, "eager_calls", 0)


@like_eager
def test_arguments_with_cycles_or_parts_are_collected(compile):
    class Slotted:
        __slots__ = ("weight",)

    first, second = compile(lambda model, x: model(x)), compile(lambda model, x: model(x) + 1)
    models, holder, scaled = [Hooked(), Split()], Slotted(), compile(lambda own, x: x * own.weight)
    holder.weight = torch.rand(16)
    results = [infer(fast, model) for fast in (first, second) for model in models], infer(scaled, holder)
    weights = [weakref.ref(x) for x in (holder.weight, *(model.layer.weight for model in models))]
    del models, holder
    gc.collect()
    return results, [weight() is None for weight in weights]


def test_a_collection_leaves_the_variants_of_living_objects():
    fast, model = anyshape.compile(lambda model, x: model(x)), Hooked()
    infer(fast, model)
    old, model.layer = model.layer, nn.Linear(16, 16)
    gc.collect()
    model.layer = old
    infer(fast, model)
    assert len(fast._family.history.traces) == 1


@like_eager
def test_what_state_no_longer_holds_is_collected(compile):
    models = [Plain(), Split(), Plain(), Stateful()]
    models[3].last = torch.ones(2, 16)
    last, compiled = weakref.ref(models[3].last), list(map(compile, models))
    before = list(map(infer, compiled))
    references = [last, *(weakref.ref(model.layer.weight) for model in models[:3])]
    models[0].layer, models[1].layer = nn.Linear(16, 16), nn.Linear(16, 16)
    models[2].layer.weight = nn.Parameter(torch.ones(16, 16))
    gc.collect()
    return before, [reference() is None for reference in references], list(map(infer, compiled))


@like_eager
def test_what_is_behind_a_weak_reference_dies_with_its_owner(compile):
    def closure(scale):
        return lambda x: x * scale

    seen = []
    for make, use in [
        (Plain, lambda own, x: own(x)),
        (lambda: torch.rand(16), lambda own, x: x * own),
        (lambda: np.ones(2), lambda own, x: x * len(own)),
        (lambda: closure(2), lambda own, x: own(x)),
    ]:
        with no_collector():
            weak = weakref.ref(owner := make())
            fast = compile(lambda x, weak=weak, use=use: -x if weak() is None else use(weak(), x))
            seen.append(infer(fast))
            del owner
            seen.append((weak() is None, infer(fast)))
    return seen
