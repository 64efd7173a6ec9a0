"""State that the code reads through a cache, a method, a dispatcher or TorchScript."""

import configparser
import dataclasses
import enum
import functools
import types
from concurrent.futures import Future

import numpy as np
import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager
from behaviour.models import around, mlp, rows
from torch import nn

import anyshape


@like_eager
def test_lru_cached_model(compile):
    """A model is built once behind functools.cache, as a service's get_model() is."""
    get_model = functools.cache(mlp)
    fast, x = compile(lambda x: get_model()(x)), rows()
    with torch.no_grad():
        return torch.allclose(fast(x), fast(x))


@like_eager
def test_lru_cached_random_projection(compile):
    """An lru_cache holds a random projection, which is to stay the same for all calls."""

    @functools.lru_cache
    def projection():
        return torch.randn(16, 4)

    fast, x = compile(lambda x: x @ projection()), rows()
    return torch.equal(fast(x), fast(x))


@like_eager
def test_lru_cached_settings(compile):
    """Settings come from a warm functools.cache, and are edited between calls."""
    get_settings = functools.cache(lambda: types.SimpleNamespace(scale=1.0))
    get_settings()
    fast, x = compile(lambda x: x * get_settings().scale), rows()
    first = fast(x)
    get_settings().scale = 2.0
    return first, fast(x)


@like_eager
def test_lru_cached_model_to_eval(compile):
    """A model that comes from a warm functools.cache is put in eval mode between calls."""
    get_model = functools.cache(lambda: nn.BatchNorm1d(16))
    get_model()
    fast, x = compile(lambda x: get_model()(x)), rows()
    with torch.no_grad():
        first = fast(x)
        get_model().eval()
        return first, fast(x)


@like_eager
def test_scripted_bn_eval(compile):
    """A TorchScript batch norm is put in eval mode after the first call."""
    s = torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)))
    fast, x = compile(lambda x: s(x)), rows()
    with torch.no_grad():
        first = fast(x)
        s.eval()
        return first, fast(x)


@like_eager
def test_scripted_attribute_changed(compile):
    """A TorchScript module's temperature is changed after the first call."""

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = 1.0

        def forward(self, x):
            return x / self.temperature

    scripted = torch.jit.script(Scale())
    return around(compile, nn.Sequential(scripted), lambda m: setattr(scripted, "temperature", 2.0))


@like_eager
def test_arg_dataclass_method_global(compile):
    """A dataclass argument has a property that reads a setting which changes."""
    settings = {"scale": 1.0}

    @dataclasses.dataclass
    class Batch:
        pixels: torch.Tensor

        @property
        def normalised(self):
            return self.pixels / settings["scale"]

    fast, batch = compile(lambda batch: batch.normalised), Batch(rows())
    first = fast(batch)
    settings["scale"] = 255.0
    return first, fast(batch)


@like_eager
def test_enum_attr(compile):
    """An Enum's method reads a setting that changes."""
    settings = {"slope": 0.1}

    class Activation(enum.Enum):
        LEAKY = 1

        def apply(self, x):
            return F.leaky_relu(x, settings["slope"])

    class M(nn.Module):
        kind = Activation.LEAKY

        def forward(self, x):
            return self.kind.apply(x)

    return around(compile, M(), lambda m: settings.update(slope=0.5))


@like_eager
def test_singledispatch_reads_global(compile):
    """A helper behind functools.singledispatch reads a setting that changes."""
    settings = {"scale": 1.0}

    @functools.singledispatch
    def scaled(x):
        raise TypeError

    @scaled.register
    def _(x: torch.Tensor):
        return x * settings["scale"]

    fast, x = compile(lambda x: scaled(x)), rows()
    first = fast(x)
    settings["scale"] = 2.0
    return first, fast(x)


@like_eager
def test_partialmethod_state(compile):
    """A method made by functools.partialmethod reads a setting that changes."""
    settings = {"scale": 1.0}

    class M(nn.Module):
        forward = functools.partialmethod(lambda self, x, shift: x * settings["scale"] + shift, shift=1)

    return around(compile, M(), lambda m: settings.update(scale=2.0))


@like_eager
def test_object_array_setting(compile):
    """Per-class settings sit in a NumPy array of objects."""
    scales = np.array([1.0, None], dtype=object)
    fast, x = compile(lambda x: x * scales[0]), rows()
    first = fast(x)
    scales[0] = 2.0
    return first, fast(x)


@like_eager
def test_configparser_settings(compile):
    """A scale is read from a ConfigParser that is edited between calls."""
    settings = configparser.ConfigParser()
    settings["model"] = {"scale": "1"}
    fast, x = compile(lambda x: x * settings.getfloat("model", "scale")), rows()
    first = fast(x)
    settings["model"]["scale"] = "2"
    return first, fast(x)


@like_eager
def test_future_result(compile):
    """A model that a background thread loaded is read from its Future, and is then put in eval mode."""
    loading = Future()
    loading.set_result(nn.BatchNorm1d(16))
    fast, x = compile(lambda x: loading.result()(x)), rows()
    with torch.no_grad():
        first = fast(x)
        loading.result().eval()
        return first, fast(x)


def test_a_function_that_has_a_cache_may_be_called_without_it():
    def doubled(x):
        return x * 2

    cached = functools.lru_cache(doubled)
    fast = anyshape.compile(lambda x: doubled(x) + cached(3), strict=True)
    assert [fast(torch.ones(length)).tolist() for length in (1, 2)] == [[8], [8, 8]]
