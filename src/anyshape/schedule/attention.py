"""The iteration space of attention, over a padded batch or over sequences that lie end to end."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.graph import Node, Value
from anyshape.kernel import Index, Source, broadcast_index, build, unflatten
from anyshape.kernel.loops import AttentionKernel, Store
from anyshape.ops.attention import scale_in_kernel
from anyshape.ops.unpadding import RaggedAttention
from anyshape.shapes import Symbol, extent_of, loop_index, product


def attention_kernel(node: Node, source: Callable[[Value], Source], epilogue: Callable[..., Store]) -> AttentionKernel:
    """`epilogue(index, head, query, column)` stores the element of the result at that index."""
    queries, keys, values, bias, scale = node.args_named("query", "key", "value", "bias", "scale")
    is_ragged = isinstance(node.primitive, RaggedAttention)
    is_causal = not is_ragged and node.arg("is_causal")
    *heads, count, _ = (bias.sizes[0], *node.result.sizes[1:-2], *bias.sizes[-2:]) if is_ragged else node.result.sizes
    head, query = loop_index("head", product(heads)), loop_index("query", count)
    key, feature = loop_index("key", count if is_ragged else keys.sizes[-2]), loop_index("feature", queries.sizes[-1])
    column, head_index = loop_index("column", values.sizes[-1]), unflatten(head, heads)
    start, length = (source(node.arg(x)).at(head_index[:1]) if is_ragged else None for x in ("starts", "lengths"))

    def in_batch(value: Value, row: Symbol, within: Symbol) -> Index:
        return broadcast_index((*head_index, row, within), (*heads, extent_of(row), extent_of(within)), value.sizes)

    def place(value: Value, row: Symbol, within: Symbol) -> Index:
        if start is None:
            return in_batch(value, row, within)
        token = build.as_index(build.apply("add", start, build.index_value(row)), value.sizes[-2])
        return 0, *head_index[1:], token, within

    return AttentionKernel(
        head, query, key, feature, column,
        source(queries).at(place(queries, query, feature)),
        source(keys).at(place(keys, key, feature)),
        source(values).at(place(values, key, column)),
        None if bias is None else source(bias).at(in_batch(bias, query, key)),
        scale_in_kernel(scale, queries.sizes[-1], queries.dtype.arithmetic), is_causal,
        epilogue(place(node.result, query, column) if is_ragged else (*head_index, query, column), head, query, column),
        length,
    )  # fmt: skip
