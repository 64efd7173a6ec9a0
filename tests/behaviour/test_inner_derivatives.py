"""Code that takes derivatives itself, by `torch.autograd.grad` or `torch.func`."""

import pytest
import torch
from behaviour.comparing import like_eager
from torch import func, nn
from torch.autograd import Function, Variable, grad

import anyshape


def slope(y, x):
    return grad(y, x, torch.ones_like(y), create_graph=True)[0]


def weight():
    return nn.Parameter(torch.randn(3))


def trained(compile, function, *weights, needs_grad=False):
    """Calls it on fresh tensors of two shapes, with a backward. One program must serve both."""
    fast, seen = compile(function), []
    for rows in 2, 5:
        results = fast(x := torch.randn(rows, 3, requires_grad=needs_grad))
        if losses := [y.sin().sum() for y in results if y is not None and y.requires_grad]:
            sum(losses).backward()
        seen.append((results, x, x.grad))
    assert fast is function or (len(fast.programs), fast.eager_calls) == (1, 0)
    return seen, [x.grad for x in weights]


@like_eager
def test_a_loss_of_third_derivatives_is_trained(compile):
    w = weight()

    def residual(x):
        u = (x.requires_grad_() * w).tanh()
        return u, slope(slope(slope(u, x), x), x)

    return trained(compile, residual, w)


@like_eager
def test_a_penalty_gives_zeros_to_a_bias_before_a_kink(compile):
    critic = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.2, inplace=True), nn.Linear(4, 1))

    def penalty(x):
        mixed = Variable(x / 2, requires_grad=True)
        return [(slope(critic(mixed), mixed).norm(dim=1) - 1).square().mean()]

    return trained(compile, penalty, *critic.parameters())


@like_eager
def test_inputs_may_follow_from_one_another_or_be_unused(compile):
    w, unused = weight(), weight()

    def gradients(x):
        hidden, scale = x * w, torch.full((), 2.0, requires_grad=True)
        outputs, inputs = [hidden.sin() * scale, x.sum()], [hidden, x, w, scale, unused]
        found = grad(outputs, inputs, [x.detach(), None], retain_graph=True, allow_unused=True)
        return *found, *grad(outputs[1], unused, materialize_grads=True)

    return trained(compile, gradients, needs_grad=True)


@like_eager
def test_a_leaf_keeps_its_gradient_through_steps_without_gradients(compile):
    def descend(x):
        with torch.enable_grad():
            point = x.clone()
            constant = point * 2  # It was made before the leaf.
            point.requires_grad_()
            for _ in range(2):
                (step,) = grad((point.sin() * constant).sum(), point)
                point.data.sub_(step)
        return [point.detach()]

    with torch.no_grad():
        return trained(compile, descend)


@like_eager
def test_transforms_nest_and_pass_gradients_out(compile):
    w = weight()

    def transformed(x):
        inner = func.grad(lambda x, p: (x * p["w"]).sin().sum())
        (by_x, by_w), (value, aux) = func.grad_and_value(
            lambda x, p: (inner(x, p).square().sum(), x * 2), argnums=(0, 1), has_aux=True
        )(x, {"w": w})
        y, pull_back = func.vjp(torch.cos, x)
        return by_x, by_w["w"], value, aux, y, *pull_back(x)

    return trained(compile, transformed, w)


class Skewed(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(context, gradient):
        x, y = context.saved_tensors
        return gradient * y * x.cos()


class SkewedOnce(Skewed):
    backward = staticmethod(torch.autograd.function.once_differentiable(Skewed.backward))


@like_eager
def test_a_custom_backward_is_differentiated_unless_it_says_not(compile):
    def slopes(x):
        return slope(Skewed.apply(x), x), slope(SkewedOnce.apply(x), x)

    return trained(compile, slopes, needs_grad=True)


@like_eager
def test_a_history_from_outside_is_followed(compile):
    fast, x = compile(lambda x, other: grad((x * other).sum(), x)[0]), torch.randn(3, requires_grad=True)
    return fast(x, torch.randn(3, requires_grad=True)), fast(x, x.sin()), fast(x, x)


@like_eager
def test_an_argument_may_be_a_weight_too(compile):
    w = weight()
    fast = compile(lambda x: grad((x * w).sum(), x)[0])
    return fast(weight()), fast(w)


@like_eager
def test_an_operator_may_return_the_tensor_itself(compile):
    def by_result(operator, x):
        return grad((x * 2 + (same := operator(x))).sum(), same)

    x = torch.randn(3, requires_grad=True)
    return [compile(by_result)(operator, x) for operator in (torch.flatten, torch.Tensor.contiguous)]


@like_eager
def test_hooks_that_are_added_later_fire(compile):
    w, x, seen = weight(), torch.randn(3, requires_grad=True), []
    fast = compile(lambda x: grad((x * w).sum(), (x, w)))
    for tensor in w, x:
        seen.append(fast(x))
        with tensor.register_hook(lambda gradient: gradient * 2):
            seen.append(fast(x))
    return seen


@like_eager
def test_data_that_is_written_before_the_derivative_is_read(compile):
    def late(x):
        y = (x.requires_grad_() * x).sum()
        x.data.mul_(2)
        return grad(y, x)

    return compile(late)(torch.randn(3))


MISTAKES = {
    "appears to not have been used in the graph": lambda x: grad(x.sum(), x * 2),
    "element 0 of tensors does not require grad": lambda x: grad(x.detach().sum(), x),
    "Tensors does not require grad": lambda x: grad(x.sum(), x.detach()),
    "implicitly created only for scalar outputs": lambda x: grad(x * 2, x),
    "only Tensors of floating point dtype": lambda x: x.long().requires_grad_(),
    "backward through the graph a second time": lambda x: (grad(y := x.sin().sum(), x), grad(y, x)),
    "a second time": lambda x: (y := x.sin().sum()) + grad(y, x)[0].sum(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_errors_are_eagers(message):
    for function in MISTAKES[message], anyshape.compile(MISTAKES[message]):
        with pytest.raises(RuntimeError, match=message):
            function(torch.randn(3, requires_grad=True)).backward()


def test_forces_are_saved(tmp_path):
    w = weight()

    @torch.enable_grad()
    def forces(x):
        return -grad((x.requires_grad_() * w).sin().sum(), x)[0]

    fast = anyshape.compile(forces)
    fast(x := torch.randn(2, 3))
    fast(x)  # It requires grad now.
    assert len(fast.programs) == 1
    anyshape.save(fast, tmp_path / "forces.anyshape")
    x = torch.randn(5, 3)
    torch.testing.assert_close(anyshape.load(tmp_path / "forces.anyshape")(x), forces(x))
