"""Replacements for `torch.cond`, `torch.while_loop` and the operator `map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from anyshape.capture.scan import scan
from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.frontends.torch.tracing.proxy import Proxy, Translator
from anyshape.graph.tracer import running_tracer
from anyshape.ops.branches import cond
from anyshape.shapes import Symbolic, can_guard, eq, product, require
from anyshape.shapes.numbers import condition_of, size_of_number
from anyshape.support.pytree import leaves_of, map_leaves
from anyshape.tensor import Tensor


def traced_cond(
    _: object, pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    tracer = running_tracer()
    translator = Translator(tracer)
    if not isinstance(pred, torch.Tensor | int | float):
        raise ArgumentError(f"the predicate of cond must be a bool or a tensor, not {type(pred).__name__}")
    if not (callable(true_fn) and callable(false_fn) and isinstance(operands, tuple | list)):
        raise ArgumentError("cond takes a predicate, two functions and a tuple of their operands")
    if isinstance(pred, torch.Tensor):
        sizes = translator.traced(pred).sizes
        require(eq(product(sizes), 1), "the predicate of cond must have one element, not shape {}", sizes)
        pred = pred.bool().item()
    pred = pred != 0
    if can_guard(condition_of(pred)):  # The predicate depends only on sizes, so it acts as a plain `if`.
        return (true_fn if pred else false_fn)(*operands)
    taken = size_of_number(pred)
    assert taken is not None
    returned: list[Any] = []

    def traced(function: Callable[..., Any]) -> list[Tensor]:
        returned.append(function(*operands))
        leaves = (torch.full((), x) if x.__class__ is int else x for x in leaves_of(returned[-1]))
        return [translator.traced(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]

    chosen = iter(cond(taken, lambda: traced(true_fn), lambda: traced(false_fn)))
    if (spec := _tree_spec(returned[0])) != (other_spec := _tree_spec(returned[1])):
        raise ArgumentError(f"the branches of cond must return alike, not {spec} and {other_spec}")
    others, needs_grad = iter(leaves_of(returned[1])), translator.reads_grad and torch.is_grad_enabled()

    def either(one: Any) -> Any:
        other = next(others)
        if isinstance(one, torch.Tensor):
            return Proxy(next(chosen), needs_grad, one.device)
        if one.__class__ is int:
            number = next(chosen)
            return one if type(one) is type(other) is int and one == other else number.item()
        if one is not other and (isinstance(one, Symbolic) or isinstance(other, Symbolic) or one != other):
            raise ArgumentError(
                f"the branches of cond may differ in tensors and ints, not in a {one.__class__.__name__}"
            )
        return one

    return map_leaves(returned[0], either)


def traced_map(_: object, f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    return scan(lambda _, x: (None, f(x, *args)), None, xs)[1]


def refuse_while_loop(*_: object, **options: object) -> NoReturn:
    raise UnsupportedError("torch.while_loop is not supported", fix="if a size bounds its steps, use anyshape.scan")


def _tree_spec(structure: Any) -> str:
    return repr(map_leaves(structure, lambda x: "Tensor" if isinstance(x, torch.Tensor) else x.__class__.__name__))
