"""Differences in views and gradients that the fuzzer of Python found."""

import torch
from behaviour.comparing import like_eager
from torch import nn


@like_eager
def test_a_broadcast_axis_of_an_argument_does_not_decide_the_strides_of_a_result(compile):
    fast = compile(lambda x: x.T * 2)
    return [fast(x).stride() for x in (torch.ones(4).expand(3, 4), torch.ones(3, 1).expand(3, 4), torch.ones(3, 4))]


@like_eager
def test_every_backward_sees_a_write_to_the_data_of_an_argument(compile):
    layer, gradients = nn.Linear(4, 2), []
    fast = compile(layer)
    for _ in range(2):
        y = fast(x := torch.ones(3, 4))
        x.data.mul_(2)
        gradients += torch.autograd.grad(y.sum(), layer.weight)
    return gradients


@like_eager
def test_contiguous_under_no_grad_keeps_the_history_unless_it_copies(compile):
    weight = nn.Parameter(torch.ones(4))

    def run(x):
        y = x * 2
        turned = y.T
        with torch.no_grad():
            parts = x.contiguous(), y.contiguous(), weight.contiguous(), turned.contiguous()
        return [part * 3 for part in parts]

    results = compile(run)(x := torch.ones(3, 4, requires_grad=True))
    sum(part.sum() for part in results).backward()
    return results, x.grad, weight.grad


@like_eager
def test_contiguous_returns_a_dense_tensor_itself(compile):
    buffer = torch.ones(2, 3)
    fast = compile(lambda x: (x.contiguous(), buffer.contiguous(), y := x * 2, y.contiguous()))
    calls = [(x, *fast(x)) for x in (torch.ones(3, 4), torch.ones(4, 3).T)]
    return [(x is dense_x, buffer is dense_buffer, y is dense_y) for x, dense_x, dense_buffer, y, dense_y in calls]


@like_eager
def test_steps_that_save_nothing_allow_a_second_backward(compile):
    weight, x = nn.Parameter(torch.ones(5, 4)), torch.ones(3, 4, requires_grad=True)
    for function in lambda x: [x + weight.sum(0) + x.exp().detach()], lambda x: [h := x + weight[0], h.sum(0)]:
        fast = compile(function)
        for _ in range(2):
            loss = sum(result.sum() for result in fast(x))
            loss.backward()
            loss.backward()
    return x.grad, weight.grad


def _two_layers(x, first, second, bias):
    hidden = x @ first
    return hidden, (hidden * hidden) @ second + bias


@like_eager
def test_a_double_backward_goes_through_the_hooks_of_a_result(compile):
    leaves = [torch.randn(sizes, requires_grad=True) for sizes in ((3, 4), (4, 4), (4, 2), (2,))]
    hidden, y = compile(_two_layers)(*leaves)
    hidden.register_hook(lambda gradient: gradient * 2)
    hidden.retain_grad()
    sum(part.square().sum() for part in torch.autograd.grad(y.sum(), leaves[1:3], create_graph=True)).backward()
    return hidden.grad, [leaf.grad for leaf in leaves]


@like_eager
def test_a_gradient_has_a_history_only_in_what_it_depends_on(compile):
    leaves = [torch.randn(sizes, requires_grad=True) for sizes in ((3, 4), (4, 4), (4, 2), (2,))]
    leaves[3].register_hook(lambda gradient: -gradient)
    gradients = torch.autograd.grad(compile(_two_layers)(*leaves)[1].sum(), leaves, create_graph=True)
    gradients[0].square().sum().backward()
    return gradients, [leaf.grad for leaf in leaves]
