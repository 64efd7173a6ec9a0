"""Whatever the code reads, a change to it shows in the next call."""

import array
import dataclasses
import random
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest
import torch
from support import assert_close, assert_gives_eagers_result, raises_saying
from torch import nn
from torch.nn.utils import parametrize

import anyshape

SCALE = 2.0
OFFSET = 1.0


@dataclasses.dataclass(slots=True)
class Limits:
    high: float = 50.0


class Shift:
    def __init__(self):
        self.by = OFFSET

    def __radd__(self, x):
        return x + self.by


class Negated(nn.Module):
    def forward(self, x):
        return -x


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def helper(x, power=1):
    return x * SCALE**power


def make_model():
    class Base(nn.Module):
        gain = 1.0

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
            self.register_buffer("mean", torch.randn(16))
            self.plain = torch.randn(16)
            self.config = types.SimpleNamespace(factors=[1.0], options={"flip": False}, limits=Limits())

        def forward(self, x):
            x = helper(self.layers(x - self.mean)) * self.gain + self.plain + getattr(self, "extra", 0)
            for factor in self.config.factors:
                x = x * factor
            x = -x if self.config.options["flip"] or self.training else x
            return Shift().__radd__(x.clamp(max=self.config.limits.high))

    return Model().eval()


def step(model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, **options).step()


def first(model):
    return model.layers[0]


WEIGHT_CHANGES = {
    "one element in place": lambda m: first(m).weight[3, 5].add_(5),
    "through a detached alias": lambda m: m.state_dict()["layers.0.weight"][3, 5].add_(5),
    "data in place": lambda m: first(m).weight.data.mul_(2),
    "bias data in place": lambda m: first(m).bias.data[7].add_(2),
    "data assigned": lambda m: setattr(first(m).weight, "data", torch.randn(16, 16)),
    "data transposed": lambda m: setattr(first(m).weight, "data", first(m).weight.data.t()),
    "parameter replaced": lambda m: setattr(first(m), "weight", nn.Parameter(torch.randn(16, 16))),
    "tensors swapped": lambda m: torch.utils.swap_tensors(first(m).weight, nn.Parameter(torch.randn(16, 16))),
    "buffer in place": lambda m: m.mean.add_(1),
    "buffer replaced": lambda m: setattr(m, "mean", torch.randn(16)),
    "plain tensor replaced": lambda m: setattr(m, "plain", torch.randn(16)),
    "load_state_dict": lambda m: m.load_state_dict(make_model().state_dict()),
    "load_state_dict with assign": lambda m: m.load_state_dict(make_model().state_dict(), assign=True),
    "optimiser": step,
    "foreach optimiser": lambda m: step(m, foreach=True),
    "fused optimiser": lambda m: step(m, fused=True),
}
OTHER_CHANGES = {
    "data of another shape": lambda m: setattr(m.mean, "data", m.mean.data[:1]),
    "bias removed": lambda m: setattr(first(m), "bias", None),
    "weights tied": lambda m: setattr(m.layers[2], "weight", first(m).weight),
    "submodule replaced": lambda m: m.layers.__setitem__(1, nn.ReLU()),
    "submodule appended": lambda m: m.layers.append(Negated()),
    "submodule given a class": lambda m: setattr(first(m), "__class__", Doubled),
    "submodule given a forward": lambda m: setattr(m.layers[1], "forward", torch.sigmoid),
    "parametrization": lambda m: parametrize.register_parametrization(first(m), "weight", Negated()),
    "hook": lambda m: first(m).register_forward_hook(lambda module, args, out: out + 1),
    "pre-hook": lambda m: first(m).register_forward_pre_hook(lambda module, args: args[0] * 2),
    "hook on the root": lambda m: m.register_forward_hook(lambda module, args, out: out + 1),
    "training mode": lambda m: m.train(),
    "new attribute": lambda m: setattr(m, "extra", 3),
    "instance hides class attribute": lambda m: setattr(m, "gain", 3.0),
    "class attribute": lambda m: setattr(type(m).__base__, "gain", 3.0),
    "subclass hides class attribute": lambda m: setattr(type(m), "gain", 3.0),
    "list in config": lambda m: m.config.factors.append(3.0),
    "dict in config": lambda m: m.config.options.update(flip=True),
    "slot in config": lambda m: setattr(m.config.limits, "high", 0.1),
}


def assert_change_shows(model, change, fast=None):
    fast, x = fast or anyshape.compile(model), torch.randn(3, 16)
    with torch.no_grad():
        before = [fast(x), fast(x)][-1]
        change(model)
        expected = model(x)
        assert not np.allclose(before, expected, atol=1e-3)
        assert_close(fast(x), expected)
    assert fast.eager_calls == 0
    return fast


@pytest.mark.parametrize("change", WEIGHT_CHANGES.values(), ids=WEIGHT_CHANGES)
def test_new_weights_show_with_no_new_program(change):
    assert len(assert_change_shows(make_model(), change).programs) == 1


@pytest.mark.parametrize("change", OTHER_CHANGES.values(), ids=OTHER_CHANGES)
def test_a_changed_module_shows(change):
    assert_change_shows(make_model(), change)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (None, "SCALE", 5.0),
        (None, "OFFSET", 5.0),
        (None, "helper", torch.neg),
        (helper, "__defaults__", (3,)),
        (helper, "__code__", (lambda x, power=1: x * 7).__code__),
        (nn.Tanh, "forward", lambda self, x: x * 3),
    ],
    ids=["global", "global read by a constructor", "function", "default", "reloaded code", "library class"],
)
def test_a_change_outside_the_module_shows(owner, name, value, monkeypatch):
    def change(model):
        monkeypatch.setattr(owner, name, value) if owner else monkeypatch.setitem(globals(), name, value)

    assert_change_shows(make_model(), change)


def test_a_setting_in_another_python_module_shows(monkeypatch):
    settings = types.ModuleType("user_settings")
    settings.scale = 1.0
    monkeypatch.setitem(sys.modules, "user_settings", settings)
    assert_change_shows(lambda x: x * settings.scale, lambda _: setattr(settings, "scale", 2.0))


def test_a_global_hook_shows_when_added_and_when_removed():
    model, handles = make_model(), []
    register = nn.modules.module.register_module_forward_hook
    try:
        fast = assert_change_shows(model, lambda _: handles.append(register(lambda module, args, out: out + 1)))
        assert_change_shows(model, lambda _: handles[0].remove(), fast)
    finally:
        handles[0].remove()


def test_a_closure_cell_shows():
    scale = 1.0

    def change(_):
        nonlocal scale
        scale = 2.0

    assert_change_shows(lambda x: x * scale, change)


class OwnLocal(threading.local):
    scale = 1.0


@pytest.mark.parametrize("make", [threading.local, OwnLocal])
def test_each_thread_gets_its_own_thread_local_value(make):
    local, x = make(), torch.ones(3)
    fast = anyshape.compile(lambda x: x * getattr(local, "scale", 1.0))

    def scaled(scale):
        local.scale = scale
        return fast(x)

    assert_close(fast(x), x)
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(scaled, 2.0).result(), x * 2)
    assert_close((fast(x), scaled(3.0)), (x, x * 3))


def test_an_attribute_of_a_weight_shows():
    weight = torch.ones(16)
    weight.scale = 1.0
    assert_change_shows(lambda x: x * weight * weight.scale, lambda _: setattr(weight, "scale", 2.0))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random() + 1,
        lambda: np.random.rand() + 1,
        random.random,
        random.Random(0).random,
        lambda numbers=np.random.default_rng(0): numbers.normal(),  # noqa: B008
    ],
)
def test_python_draws_a_new_number_at_every_call(draw):
    fast = anyshape.compile(lambda x: x * draw())
    with pytest.warns(RuntimeWarning, match="uncompiled.*(Random.random|NumPy's generator)") as caught:
        drawn = {fast(torch.ones(())).item() for _ in range(4)}
    assert (len(drawn), len(caught), fast.eager_calls) == (4, 1, 4)


@pytest.mark.filterwarnings("ignore:anyshape runs")
@pytest.mark.parametrize(("seed", "draw"), [(random.seed, random.random), (np.random.seed, np.random.rand)])
def test_a_trace_uses_up_no_draw(seed, draw):
    def function(x):
        return x * draw()

    def results(call):
        seed(0)
        return [call(torch.ones(2)) for _ in range(4)]

    assert_close(results(anyshape.compile(function)), results(function))


@pytest.mark.filterwarnings("error")
def test_a_generator_that_nothing_draws_from_gets_no_warning():
    numbers = random.Random(0)
    assert_close(anyshape.compile(lambda x: x * numbers.random() if x.ndim > 1 else x)(torch.ones(2)), torch.ones(2))


def test_a_context_variable_shows():
    scale = ContextVar("scale", default=1.0)
    assert_change_shows(lambda x: x * scale.get(), lambda _: scale.set(2.0))


@pytest.mark.parametrize("make", [bytearray, partial(array.array, "B"), lambda items: memoryview(bytearray(items))])
def test_a_write_to_a_buffer_of_bytes_shows(make):
    scales = make([1, 1])
    assert_change_shows(lambda x: x * scales[1], lambda _: scales.__setitem__(1, 2))


def test_a_change_behind_a_weak_reference_shows():
    shift = Shift()
    weak = weakref.ref(shift)
    assert_change_shows(lambda x: x + weak().by, lambda _: setattr(shift, "by", 5.0))


@pytest.mark.parametrize("view_of", [types.MappingProxyType, dict.keys])
def test_a_change_behind_a_view_of_a_dict_shows(view_of):
    view = view_of(scales := {1.0: None})
    assert_change_shows(lambda x: x * sum(view), lambda _: scales.update({2.0: None}))


def test_an_object_passed_as_an_argument_is_watched():
    apply, model, x = anyshape.compile(lambda model, x: model(x)), make_model(), torch.randn(2, 16)
    for gain in 1.0, 2.0:
        model.gain = gain
        assert_close(apply(model, x), model(x))


@pytest.mark.parametrize("make", [np.array, anyshape.tensor, anyshape.from_dlpack, torch.from_numpy])
def test_a_write_to_a_captured_matrix_shows(make):
    matrix, x = make(torch.randn(16, 16).numpy()), make(torch.randn(3, 16).numpy())
    fast = anyshape.compile(lambda x: x @ (matrix * 2))
    for value in 1.0, 9.0:
        matrix[3, 5] = value
        assert_close(fast(x), np.asarray(x) @ (np.asarray(matrix) * 2))
    assert len(fast.programs) == 1


def test_a_numpy_function_never_freezes_work_on_torch_weights():
    def function(x):
        return x * (weight * 2).numpy()

    weight = torch.ones(3)
    with raises_saying(anyshape.DataDependentError, "numpy"):
        anyshape.compile(function, strict=True)(np.ones(3))
    fast = assert_gives_eagers_result(function, np.ones(3))
    weight += 1
    assert_close(fast(np.ones(3)), np.full(3, 4.0))


def test_weights_made_in_inference_mode_are_followed():
    with torch.inference_mode():
        assert_change_shows(make_model(), WEIGHT_CHANGES["one element in place"])


@pytest.mark.parametrize("change", ["one element in place", "fused optimiser"])
def test_tied_and_parametrized_weights_follow_their_source(change):
    model = make_model()
    model.layers[2].weight = first(model).weight
    parametrize.register_parametrization(model.layers[2], "weight", Negated())
    assert len(assert_change_shows(model, WEIGHT_CHANGES[change]).programs) == 1


def test_a_model_can_change_its_dtype():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = anyshape.compile(model)
    fast(x)
    assert_close(fast.double()(x.double()), model(x.double()))
    with pytest.raises(RuntimeError, match="float64"):
        fast(x)


def test_autocast_is_followed_on_and_off():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = anyshape.compile(model)
    for dtype in None, torch.bfloat16, torch.float16, None:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert_close(fast(x), model(x))


def test_the_default_dtype_is_followed():
    def function(x):
        return torch.ones(x.shape[0]), torch.full((2,), 0.1), torch.tensor(0.1), torch.arange(0.0, 3), x * 0.5

    fast, x = anyshape.compile(function), torch.ones(3)
    try:
        for dtype in torch.float32, torch.float64:
            torch.set_default_dtype(dtype)
            assert_close(fast(x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)
