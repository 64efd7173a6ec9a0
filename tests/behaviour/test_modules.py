"""Scripted, lazy, parametrized and quantised modules."""

import torch
from behaviour.comparing import like_eager
from behaviour.models import fixed, mlp, rows, small_mlp, train
from torch import nn
from torch.nn.utils import parametrizations, parametrize


@like_eager
def test_scripted_module(compile):
    """A TorchScript module, such as torch.jit.load gives, is compiled."""
    return compile(torch.jit.script(mlp()))(rows())


@like_eager
def test_parametrize_through_stand_in(compile):
    """A parametrization is registered on the compiled module itself."""
    fast, x = compile(nn.Linear(16, 4)), rows()
    first = fast(x)
    parametrize.register_parametrization(fast, "weight", nn.Sigmoid())
    return first, fast(x)


@like_eager
def test_parametrize_cached(compile):
    """Calls are made inside parametrize.cached()."""
    m, x = nn.Sequential(parametrizations.weight_norm(nn.Linear(16, 8))), rows()
    fast = compile(m)
    with parametrize.cached():
        return fast(x), fast(rows(2)), m(x)


@like_eager
def test_lazy_module(compile):
    """A model with a LazyLinear is compiled before its first call."""
    return compile(nn.Sequential(nn.LazyLinear(4)))(rows()).shape


@like_eager
def test_qat(compile):
    """Quantisation-aware training with FakeQuantize."""
    from torch.ao.quantization import FakeQuantize

    return train(compile, nn.Sequential(nn.Linear(16, 8), FakeQuantize()))


@like_eager
def test_dynamic_quant(compile):
    """A model after quantize_dynamic."""
    return compile(torch.ao.quantization.quantize_dynamic(mlp()))(rows())


@like_eager
def test_scripted_module_at_several_shapes(compile):
    """A TorchScript module is compiled."""
    fast = compile(torch.jit.script(small_mlp()))
    with torch.no_grad():
        return [fast(fixed(n, 6)) for n in (2, 5)]
