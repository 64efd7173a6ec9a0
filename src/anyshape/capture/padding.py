"""`padding=`: finds the tokens that a mask describes, and makes the results zero where it is."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.tree import Constant, Leaf, Tree
from anyshape.errors import ArgumentError
from anyshape.graph import Tracer, Value
from anyshape.ops import PRIMITIVES
from anyshape.ops.pointwise import where
from anyshape.ops.unpadding import DeclarePadding
from anyshape.ops.windows import Regroup
from anyshape.passes.padding.axes import Tokens, follow_tokens, in_five, sizes_of
from anyshape.passes.padding.results import TokensInPlace
from anyshape.shapes import Size, all_of, eq
from anyshape.shapes.environment import decide
from anyshape.tensor import Sizes, Tensor


def require_parameter(function: Callable[..., Any], padding: str | int) -> None:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return
    kinds = {parameter.kind for parameter in parameters.values()}
    if isinstance(padding, str):
        exists = padding in parameters or inspect.Parameter.VAR_KEYWORD in kinds
    else:
        exists = padding < len(parameters) or inspect.Parameter.VAR_POSITIONAL in kinds
    if not exists:
        raise ArgumentError(f"padding={padding!r} is none of the parameters, which are {', '.join(parameters)}")


def _mask_argument(function: Callable[..., Any], arguments: Arguments, padding: str | int) -> Tree | None:
    if isinstance(padding, int):
        if padding < len(arguments.args):
            return arguments.spec[0].children[padding]
        padding = next(iter(list(inspect.signature(function).parameters)[padding:]), "")
    return dict(arguments.by_parameter(function)).get(padding)


class Padding:
    """It is made before the code runs, since that may write to its arguments."""

    def __init__(self, tracer: Tracer, mask: Value, candidates: Sequence[Value]) -> None:
        self._tracer, self._mask, self._candidates = tracer, mask, candidates

    @staticmethod
    def of(
        padding: str | int | None,
        function: Callable[..., Any],
        arguments: Arguments,
        traced: Mapping[int, Tensor],
        tracer: Tracer,
    ) -> Padding | None:
        """Returns None for a call with no mask."""
        given = None if padding is None else _mask_argument(function, arguments, padding)
        if given is None or given == Constant.of(None):
            return None
        position = given.which if isinstance(given, Leaf) and given.kind == "input" else -1
        if (mask := traced.get(position)) is None or mask.ndim != 2:
            kind = arguments.type_of(given).__name__
            found = f"a {kind}" if mask is None else f"of shape {list(arguments.tensors[position].shape)}"
            raise ArgumentError(f"padding={padding!r} must be a tensor of shape [batch, length], but is {found}")
        others = [tracer.value_of(x) for x in traced.values() if x is not mask and x.ndim >= 2]
        return Padding(tracer, tracer.value_of(mask), others)

    def zeroed(self, results: Sequence[Tensor]) -> list[Tensor]:
        tracer, lengths = self._tracer, self._lengths_masked()
        source = next((x for x in self._candidates if not lengths or sizes_of(x)[1] in lengths), None)
        if source is None or self._is_crossed(source) or not decide(all_of(*map(eq, self._mask.sizes, source.sizes))):
            return list(results)
        tracer.append(PRIMITIVES[DeclarePadding.operator], (self._mask, source))
        values, extents = list(map(tracer.value_of, results)), sizes_of(self._mask)
        found = TokensInPlace(tracer.graph.nodes, source).found
        return [
            self._zeroed(x, sizes_of(value), found[value]) if value in found and 0 not in extents else x
            for x, value in zip(results, values, strict=True)
        ]

    def _is_crossed(self, source: Value) -> bool:
        """Tells whether the code applies the mask as if the tokens were `[length, batch]`, which may be equal."""
        masks, tokens = (follow_tokens(self._tracer.graph.nodes, x) for x in (self._mask, source))
        for node in self._tracer.graph.nodes:
            for mask, x in itertools.product(node.operands, repeat=2):
                if mask in masks and x in tokens and mask not in tokens:
                    own = masks[mask].shifted(len(x.sizes) - len(mask.sizes))
                    if own.batch == tokens[x].position != tokens[x].batch:
                        return True
        return False

    def _lengths_masked(self) -> set[Size]:
        """Returns the lengths that the code masks. A decoder may have as many tokens as its encoder by chance."""
        made, others = {self._mask}, set(self._tracer.graph.inputs) - {self._mask}
        for node in self._tracer.graph.nodes:
            if not others.isdisjoint(node.operands):
                others.update(node.results)
            elif not made.isdisjoint(node.operands):
                made.update(node.results)
        if not any(self._mask in node.operands for node in self._tracer.graph.nodes):
            return set()
        return {sizes_of(self._mask)[1], *(size for x in made for size in [n for n in sizes_of(x) if n != 1][-1:])}

    def _zeroed(self, x: Tensor, sizes: Sizes, tokens: Tokens) -> Tensor:
        (batch, length), is_real = sizes_of(self._mask), self._tracer.tensor_of(self._mask) != 0
        own = tuple(size if axis in tokens.axes else 1 for axis, size in enumerate(sizes))
        five, order = in_five(own, tokens, (batch, length))
        spread = Regroup.operator(is_real, (batch, length, 1, 1, 1)).permute([order.index(axis) for axis in range(5)])
        return where(Regroup.operator(spread.expand(five), own), x, x.new_zeros(()))
