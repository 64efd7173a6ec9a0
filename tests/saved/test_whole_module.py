"""A file does all that a call of the module does: its hooks and its own `__call__` too."""

import pytest
import torch
from torch import nn

import anyshape


class Scaled(nn.Linear):
    def forward(self, x, scale=1.0):
        return super().forward(x) * scale


@pytest.fixture
def reloaded(tmp_path):
    def reload(fast):
        anyshape.save(fast, tmp_path / "file")
        return anyshape.load(tmp_path / "file")

    return reload


def assert_alike(loaded, model, *args, **kwargs):
    torch.testing.assert_close(loaded(*args, **kwargs), model(*args, **kwargs))


def test_hooks_that_change_the_arguments_and_the_result(reloaded):
    model = Scaled(4, 2)
    model.register_forward_pre_hook(lambda _, args: (args[0]["pixels"] / 255 + args[1] + args[2],))
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, {"scale": 3.0} | kwargs), with_kwargs=True)
    model.register_forward_hook(lambda _, args, out: {"p": out.softmax(-1), "x": args[0]})
    fast, pixels = anyshape.compile(model), torch.randint(255, (9, 4), dtype=torch.uint8)
    for x in pixels[:2], pixels[:2].float():
        fast({"pixels": x}, 1, 2)
    loaded = reloaded(fast)
    for x in pixels, pixels.float():
        assert_alike(loaded, model, {"pixels": x}, 1, 2)
    assert_alike(reloaded(loaded), model, {"pixels": pixels}, 1, 2)
    with pytest.raises(TypeError, match="scale"):
        loaded({"pixels": pixels}, 1, scale=1.0)


def test_hooks_as_they_are_when_it_is_saved(reloaded):
    model, x = Scaled(4, 2), torch.randn(3, 4)
    fast = anyshape.compile(model)
    with model.register_forward_hook(lambda _, args, out: out * 2):
        fast(x)
    assert_alike(reloaded(fast), model, x)
    fast.reset()
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: out + 1):
        assert_alike(reloaded(fast), model, x)


def test_a_hook_may_branch_on_sizes_and_data(reloaded):
    model, x = Scaled(4, 2), torch.rand(7, 4) + 100
    model.register_forward_pre_hook(lambda _, args: args[0] / 255 if args[0].max() > 1 else args[0])
    model.register_forward_hook(lambda _, args, out: out.relu() if len(out) > 5 else -out)
    fast = anyshape.compile(model)
    fast(x), fast(x[:2])
    loaded = reloaded(fast)
    assert_alike(loaded, model, x[1:])
    assert_alike(loaded, model, x[:3])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_a_hook_computes(reloaded, norm):
    model, x = norm(nn.Linear(4, 2)).eval(), torch.randn(3, 4)
    fast = anyshape.compile(model)
    with torch.no_grad():
        fast(x)
        for parameter in model.parameters():
            parameter.add_(1)
    assert_alike(reloaded(fast), model, x)


def test_its_own_call_and_an_assigned_forward(reloaded):
    class Own(Scaled):
        def __call__(self, left, right, *, bias=0.5):
            return super().__call__(left - right, 2.0) + bias

    model, (x, y) = Own(4, 2), torch.randn(2, 3, 4)
    model.register_forward_hook(lambda _, args, out: out.tanh())
    fast = anyshape.compile(model)
    fast(x, y)
    assert_alike(reloaded(fast), model, right=y, left=x)
    inner = fast.forward
    fast.forward = lambda *args: inner(*args) * 3
    assert_alike(reloaded(fast), fast, x, y)


@pytest.mark.parametrize("effect", [print, [].append])
def test_a_hook_that_cannot_be_saved_is_named(reloaded, effect):
    def spy(module, args, out):
        effect(out)

    model = Scaled(4, 2)
    model.register_forward_hook(spy)
    fast = anyshape.compile(model)
    fast(torch.ones(3, 4))
    with pytest.raises(anyshape.UnsupportedError, match=r"the hook \S*spy"):
        reloaded(fast)
