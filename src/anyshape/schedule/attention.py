"""The iteration space of attention, over a padded batch or over sequences that lie end to end."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.graph import Node, Value
from anyshape.kernel import Index, Scalar, Source, broadcast_index, build, unflatten
from anyshape.kernel.loops import AttentionKernel, Store
from anyshape.ops.attention import WrittenOutAttention, scale_in_kernel
from anyshape.ops.pointwise import Convert, Elementwise
from anyshape.ops.unpadding import RaggedAttention, RaggedWrittenOutAttention
from anyshape.ops.views import Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.shapes import Size, Symbol, extent_of, is_negative, loop_index, maximum, mod, product
from anyshape.tensor import Sizes


def attention_kernel(node: Node, source: Callable[[Value], Source], epilogue: Callable[..., Store]) -> AttentionKernel:
    """`epilogue(index, head, query, column)` stores the element of the result at that index."""
    queries, keys, values, bias, scale = node.args_named("query", "key", "value", "bias", "scale")
    is_ragged = isinstance(node.primitive, RaggedAttention)
    is_written_out = isinstance(node.primitive, WrittenOutAttention | RaggedWrittenOutAttention)
    is_causal = not (is_ragged or is_written_out) and node.arg("is_causal")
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

    def of_scores(value: Value | None) -> Scalar | None:
        return None if value is None else source(value).at(in_batch(value, query, key))

    factor = of_scores(scale) if is_written_out else scale_in_kernel(scale, queries.sizes[-1], queries.dtype.arithmetic)
    assert factor is not None
    return AttentionKernel(
        head, query, key, feature, column,
        source(queries).at(place(queries, query, feature)),
        source(keys).at(place(keys, key, feature)),
        source(values).at(place(values, key, column)),
        of_scores(bias), factor, is_causal,
        epilogue(place(node.result, query, column) if is_ragged else (*head_index, query, column), head, query, column),
        length, group=_group(keys, values, node.result.sizes[:-2]),
        hidden=of_scores(node.arg("hidden")) if is_written_out else None, is_safe=not is_written_out,
    )  # fmt: skip


def _group(keys: Value, values: Value, heads: Sizes) -> Size:
    """Returns how many heads in a row have the same keys and values."""
    (size, misfit), (other, other_misfit) = _run_of(keys, heads), _run_of(values, heads)
    if 1 in (size, other) or 0 in keys.sizes + values.sizes:
        return 1
    # Sizes may be equal by a fact that their expressions do not show, so that is tested at run time.
    misfit += other_misfit + maximum(size - other, other - size) + mod(product(heads), maximum(size, 1))
    return maximum(size * is_negative(misfit - 1), 1)


def _run_of(value: Value, heads: Sizes) -> tuple[Size, Size]:
    """Returns how many heads in a row read the same matrix, and a size that must be zero for that to hold."""
    if (run := _broadcast_run(value.sizes[:-2], heads)) != 1:
        return run, 0
    return _repeats(value, product(value.sizes[-2:])), maximum(product(heads) - product(value.sizes[:-2]), 0)


def _repeats(value: Value, block: Size) -> Size:
    """Returns how many times in a row each block of so many elements is repeated."""
    node = value.node
    if node is None or len(node.operands) != 1:
        return 1
    (source,), primitive, rank = node.operands, node.primitive, len(value.sizes)
    if isinstance(primitive, Expand):
        split = next((axis for axis in range(rank, -1, -1) if product(value.sizes[axis:]) == block), 0)
        return _broadcast_run(((1,) * rank + source.sizes)[-rank:][:split], value.sizes[:split])
    if isinstance(primitive, Reshape | StrictReshape | Convert | Elementwise):
        return _repeats(source, block)
    keeps_heads = (isinstance(primitive, Slice) and node.arg("axis") >= rank - 2) or (
        isinstance(primitive, Permute) and node.arg("axes")[:-2] == tuple(range(rank - 2))
    )
    return _repeats(source, product(source.sizes[-2:])) if keeps_heads and block == product(value.sizes[-2:]) else 1


def _broadcast_run(own: Sizes, wanted: Sizes) -> Size:
    """Returns the product of the last of the wanted sizes, for as long as they are broadcast from one."""
    kept = max((axis + 1 for axis, size in enumerate(own, len(wanted) - len(own)) if size != 1), default=0)
    return product(wanted[kept:])
