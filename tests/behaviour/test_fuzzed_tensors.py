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
