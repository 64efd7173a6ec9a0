"""Errors, the handlers that catch them, and the effects that come before them."""

import contextlib

import torch
from behaviour.comparing import like_eager
from behaviour.models import fixed, raised, rows


@like_eager
def test_except_swallows_data_branch(compile):
    """A broad `except Exception` surrounds a branch on data."""

    def f(x):
        try:
            if x.abs().max() > 1:
                x = x / x.abs().max()
        except Exception:
            pass
        return x

    return compile(f)(rows())


@like_eager
def test_except_runtime_error_swallows_refusal(compile):
    """A NaN guard sits inside `except RuntimeError`, the usual handler for running out of memory."""

    def f(x):
        try:
            if torch.isnan(x).any():
                x = torch.nan_to_num(x)
            return x * 2
        except RuntimeError:
            return torch.zeros_like(x)

    return compile(f)(rows())


@like_eager
def test_error_midway_keeps_writes(compile):
    """A call counts itself in a buffer and then fails on an index; eager keeps the count."""
    seen, table = torch.zeros(()), rows()

    def f(ids):
        seen.add_(1)
        return table[ids]

    fast = compile(f)
    return fast(torch.tensor([1])), raised(fast, torch.tensor([9])), seen


@like_eager
def test_except_index_error(compile):
    """try/except gives a default for an index that is out of range in a later call."""

    def f(x):
        try:
            return x[3]
        except IndexError:
            return x[-1]

    fast = compile(f)
    return fast(rows(5)), fast(rows(2))


@like_eager
def test_write_to_a_leaf_is_an_error(compile):
    """Writing to a leaf that needs gradients raises; writing to its copy passes them on."""
    fast, seen = compile(lambda x: x.mul_(3).sin()), []
    for n in 2, 5:
        leaf = fixed(n, grad=True)
        middle = leaf.clone()
        (fast(middle).sum() + middle.square().sum()).backward()
        try:
            fast(leaf)
            seen.append("allowed")
        except RuntimeError:
            seen.append("raised")
        seen += [leaf.grad, leaf.detach().clone()]
    return seen


@like_eager
def test_count_before_a_failure(compile):
    """A buffer counts attempts, also the one that then fails on its shapes."""
    attempts = torch.zeros(())

    def add(a, b):
        attempts.add_(1)
        return a + b

    fast = compile(add)
    fast(fixed(3), fixed(3))
    with contextlib.suppress(RuntimeError):
        fast(fixed(4), fixed(5))
    return attempts
