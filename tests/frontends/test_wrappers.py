"""Weights of wrapper subclasses, which list their inner tensors by `__tensor_flatten__`."""

import pytest
import torch
from support import assert_close, assert_follows_eager, runs_in_python
from torch import nn
from torch.nn import functional

import anyshape

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """It has only `__torch_dispatch__`, and answers `linear` unlike the operators that this decomposes into."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, size, strides):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator in (aten.t.default, aten.detach.default):
            return cls(operator(args[0].codes), args[0].scale)
        result = operator(*(x.codes.float() * x.scale if isinstance(x, Scaled) else x for x in args), **kwargs or {})
        return result + 1 if operator is aten.linear.default else result


class Doubled(Scaled):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result * 2 if function is functional.linear else result


def weight(kind=Scaled):
    return kind(torch.randint(-9, 9, (4, 6), dtype=torch.int8), 0.5)


def layer(kind=Scaled):
    made = nn.Linear(6, 4)
    made.weight = nn.Parameter(weight(kind), requires_grad=False)
    return made


@pytest.mark.parametrize("kind", [Scaled, Doubled])
def test_a_subclass_gets_the_operators_that_eager_gives_it(kind):
    fast = assert_follows_eager(model := layer(kind), [(torch.randn(rows, 6),) for rows in (3, 1, 8)])
    with torch.inference_mode():
        assert_close(fast(x := torch.randn(3, 6)), model(x))
    assert fast.eager_calls == 0


def test_the_code_may_make_wrappers_of_any_shape():
    assert_follows_eager(
        lambda x: Scaled(x.char(), 3.0).sum(0) + Scaled(x, 1.0).shape[0], [(torch.randn(n, 2) * 9,) for n in (3, 5)]
    )


@torch.no_grad()
def test_all_that_a_wrapper_holds_is_guarded(monkeypatch):
    fast, x = anyshape.compile(model := layer()), torch.randn(3, 6)
    before = fast(x)
    for change in (
        lambda: model.weight.codes.add_(1),
        lambda: setattr(model.weight, "scale", 3),
        lambda: setattr(model.weight, "codes", weight().codes),
        lambda: torch.utils.swap_tensors(model.weight, nn.Parameter(weight(), requires_grad=False)),
        lambda: setattr(model.weight, "__class__", Doubled),
        lambda: monkeypatch.setattr(Doubled, "__torch_function__", torch._C._disabled_torch_function_impl),
    ):
        change()
        expected = model(x)
        assert not torch.allclose(before, expected)
        assert_close(before := fast(x), expected)
    assert fast.eager_calls == 0


@pytest.mark.parametrize("keeps", [False, True])
def test_a_wrapper_that_outlives_the_call_is_made_in_python(keeps):
    kept = []

    @anyshape.compile
    def wrap(x):
        return kept.append(Scaled(x + 1, 2.0)) if keeps else Scaled(x + 1, 2.0)

    with runs_in_python("outlives"):
        results = [wrap(torch.full((2,), value)) for value in (1.0, 2.0)]
    assert [x.codes.tolist() for x in (kept if keeps else results)] == [[2, 2], [3, 3]]


def test_gradients_above_torch_dispatch_are_left_to_pytorch():
    fast, x = anyshape.compile(model := layer().requires_grad_(False)), torch.randn(3, 6)
    assert_close(fast(x), model(x))
    assert fast.eager_calls == 0
    model.weight.requires_grad_()
    with runs_in_python("gradients through"):
        assert_close(*(torch.autograd.grad(one(x).sum(), model.weight) for one in (fast, model)))
