"""Modes, transforms and tensor subclasses around a compiled call."""

import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager
from behaviour.models import fixed, mlp, rows, small_mlp


@like_eager
def test_inference_mode_query(compile):
    """The code asks torch.is_inference_mode_enabled(), and is called under no_grad and then inference_mode."""
    fast, x = compile(lambda x: x.softmax(-1) if torch.is_inference_mode_enabled() else x + 0), rows()
    with torch.no_grad():
        first = fast(x)
    with torch.inference_mode():
        return first, fast(x).clone()


@like_eager
def test_flop_counter(compile):
    """FlopCounterMode counts a call after warm-up."""
    from torch.utils.flop_counter import FlopCounterMode

    fast, x = compile(mlp()), rows()
    with torch.no_grad():
        fast(x)
        with FlopCounterMode(display=False) as counter:
            fast(x)
    return counter.get_total_flops()


@like_eager
def test_make_fx_of_compiled(compile):
    """make_fx records a compiled function that has been called."""
    from torch.fx.experimental.proxy_tensor import make_fx

    fast, x = compile(lambda x: x.tanh() * 2), rows()
    fast(x)
    return make_fx(lambda x: fast(x) + 1)(x)(rows())


@like_eager
def test_jit_trace_of_compiled(compile):
    """torch.jit.trace, as the classic ONNX export uses, is given a compiled model that has been called."""
    fast, x = compile(mlp().eval()), rows()
    with torch.no_grad():
        fast(x)
        return torch.jit.trace(fast, x)(rows())


@like_eager
def test_tensor_subclass(compile):
    """An argument of a plain Tensor subclass, as torchvision's tv_tensors and fastai's are."""

    class Image(torch.Tensor):
        pass

    return compile(lambda x: x + 1)(rows().as_subclass(Image)).as_subclass(torch.Tensor)


@like_eager
def test_vmap_outside(compile):
    """torch.vmap is applied to a compiled model."""
    return torch.vmap(compile(mlp()))(torch.randn(3, 4, 16))


@like_eager
def test_function_mode_around_a_warm_model(compile):
    """A TorchFunctionMode that rounds the weights of linear layers is entered after the first call."""

    class Coarse(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.linear:
                args = args[0], (args[1] * 2).round() / 2, *args[2:]
            return func(*args, **(kwargs or {}))

    fast, a, b = compile(small_mlp()), fixed(2, 6), fixed(5, 6)
    with torch.no_grad():
        first = fast(a)
        with Coarse():
            inside = fast(b)
        return first, inside, fast(b)


@like_eager
def test_subclass_survives_the_call(compile):
    """A bare subclass marks tensors as masks; the code tests for it, and results keep it."""

    class Mask(torch.Tensor):
        pass

    def enlarge(x):
        return F.interpolate(x, scale_factor=2, mode="nearest" if isinstance(x, Mask) else "linear")

    fast = compile(enlarge)
    outs = [fast(fixed(1, 1, 3)), fast(fixed(1, 1, 4).as_subclass(Mask))]
    return [(out.as_subclass(torch.Tensor), type(out).__name__) for out in outs]


@like_eager
def test_vmap_over_rows_with_a_constant(compile):
    """torch.vmap of a function that scales each row by a Python number."""
    fast = compile(torch.vmap(lambda v: v * 0.5))
    return [fast(fixed(n, 3)) for n in (2, 5)]


@like_eager
def test_function_mode_outlives_its_block(compile):
    """The first call is made under a TorchFunctionMode, and the next is not."""

    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return out * 2 if func is F.linear else out

    fast, a, b = compile(small_mlp()), fixed(2, 6), fixed(5, 6)
    with torch.no_grad():
        with Doubling():
            inside = fast(a)
        return inside, fast(b)
