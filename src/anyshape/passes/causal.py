"""Replaces an attention mask that only hides the future with `is_causal`, so that kernels skip half the scores."""

from __future__ import annotations

import math
from functools import cache, partial

from anyshape.graph import Graph, Value, map_values
from anyshape.kernel import Index, Scalar, Source, broadcast_index, build, loop_nest
from anyshape.ops import Pattern
from anyshape.ops.attention import Attention
from anyshape.passes.rebuild import Rebuilder
from anyshape.tensor import Sizes

_MAX_DEPTH = 40


class _NotAFormula(Exception):
    """The mask depends on more than its indices."""


def recognise_causal_masks(graph: Graph) -> Graph:
    rebuilder, is_causal = Rebuilder(graph), cache(_is_causal)
    for node in rebuilder:
        if type(node.primitive) is Attention:
            query, key, value, bias, scale = node.args_named("query", "key", "value", "bias", "scale")
            if bias is not None and is_causal(bias, (*node.result.sizes[:-1], key.sizes[-2])):
                causal = rebuilder.emit(Attention, query, key, value, None, scale, True, kind=node.result.type)
                rebuilder.replace(causal)
    return rebuilder.graph


def _is_causal(bias: Value, scores: Sizes) -> bool:
    @cache
    def element(value: Value, depth: int, index: Index) -> Scalar:
        node = value.node
        if node is None or node.primitive.pattern not in (Pattern.POINTWISE, Pattern.VIEW) or depth > _MAX_DEPTH:
            raise _NotAFormula
        sources = map_values(node.args, lambda x: Source(x.sizes, x.dtype, partial(element, x, depth + 1)))
        return node.primitive.lower(value.type, index, *sources)

    if 0 in scores:
        return False
    _, index = loop_nest("i", scores)
    query, key = map(build.index_value, index[-2:])
    shown, hidden = build.constant(0, bias.dtype), build.constant(-math.inf, bias.dtype)
    try:
        found = element(bias, 0, broadcast_index(index, scores, bias.sizes))
    except _NotAFormula:
        return False
    return found is build.select(build.apply("le", key, query), shown, hidden) or found is build.select(
        build.apply("lt", query, key), hidden, shown
    )
