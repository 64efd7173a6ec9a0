"""Notes, for each ATen call, whether its result is a view, and else the order in which PyTorch lays its axes out."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from anyshape.errors import DataDependentError
from anyshape.frontends.torch.aten.complex import Pairs
from anyshape.frontends.torch.tensors import tensors_in
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy, Translator
from anyshape.graph import Tracer
from anyshape.graph.dim_orders import Order, Rule, Steps, channels_last, inverse, order_of, pointwise_order
from anyshape.introspect.observation import RunEagerly
from anyshape.shapes import guard
from anyshape.support.pytree import instances_in
from anyshape.tensor import Sizes, Tensor

CHANNELS_LAST = torch.channels_last, torch.channels_last_3d


def _like_first(rank: int, operands: Sequence[Steps]) -> Order:
    return pointwise_order(rank, operands[:1])


def _channels_last(rank: int, operands: Sequence[Steps]) -> Order:
    return channels_last(rank)


def _is_channels_last(rank: int, steps: Steps) -> bool:
    if rank not in (4, 5) or len(steps) != rank or not steps[1]:
        return False
    real = [axis for axis in channels_last(rank) if steps[axis]]
    return [axis for axis in order_of(steps) if steps[axis]] == real != sorted(real)


def _format_of_first(rank: int, operands: Sequence[Steps]) -> Order:
    return _format_of_all(rank, operands[:1])


def _format_of_all(rank: int, operands: Sequence[Steps]) -> Order:
    is_last = operands and all(_is_channels_last(rank, steps) for steps in operands)
    return channels_last(rank) if is_last else tuple(range(rank))


def _format_of_any(rank: int, operands: Sequence[Steps]) -> Order:
    return _format_of_all(rank, [steps for steps in operands if _is_channels_last(rank, steps)])


_RULES: dict[str, Rule] = {
    name: rule
    for rule, names in (
        (pointwise_order, "where hardswish hardsigmoid leaky_relu elu relu6 prelu __and__ __or__ __xor__ floor_divide"),
        (pointwise_order, "rsub isclose"),
        (_like_first, "to _to_copy type_as flip dropout glu sort argsort index_fill index_put slice_scatter"),
        (_like_first, "select_scatter zeros_like ones_like full_like empty_like rand_like randn_like"),
        (_format_of_any, "conv2d conv3d conv_transpose2d convolution"),
        (_format_of_all, "cat concat concatenate"),
        (_format_of_first, "batch_norm native_batch_norm group_norm pad constant_pad_nd interpolate"),
        (_format_of_first, "pixel_shuffle pixel_unshuffle channel_shuffle"),
    )
    for name in names.split()
}
_ROW_MAJOR = {
    getattr(torch.ops.aten, name).default for name in ("linear", "mm", "bmm", "addmm", "embedding", "layer_norm")
}
_SPATIAL = "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d", "upsample_", "_upsample_"


@cache
def _rule_of(function: Any) -> Rule | None:
    name = function.__name__.partition(".")[0]
    if torch.Tag.pointwise in getattr(function, "tags", ()) and name != "masked_fill":
        return pointwise_order
    return _format_of_first if name.startswith(_SPATIAL) else _RULES.get(name)


@cache
def _gives_dense(function: Any) -> bool:
    return _rule_of(function) is pointwise_order or function.__name__.partition(".")[0] in ("to", "_to_copy", "type_as")


def note_results(tracer: Tracer, function: Any, args: Any, returned: Any, memory_format: Any = None) -> None:
    """A translation may end in a view of what it computed, where PyTorch's result has memory of its own."""
    if not (results := [tracer.alias_of(x.traced) for x in instances_in([returned], Proxy)]):
        return
    translator, rule = Translator(tracer, takes_pairs=True), _rule_of(function)
    operands = [tracer.alias_of(translator.traced(x)) for x in tensors_in(args)]
    is_complex = bool(instances_in([returned], ComplexProxy))
    if memory_format in CHANNELS_LAST:
        rule = _channels_last
    elif memory_format is torch.contiguous_format:
        rule = None
    for result in results:
        if not any(alias in operands for alias in result.lineage()):
            if not result.storage.owner and (_gives_dense(function) or tracer.layouts.is_dense(result)):
                tracer.layouts.note_dense(result)
            result.source = None
            if rule and len(result.sizes) > 1 and not result.storage.owner:
                aligned = [tracer.alias_of(_aligned(translator.to_ours(x), is_complex)) for x in tensors_in(args)]
                tracer.dim_orders.note(result, rule, aligned)
                tracer.layouts.note(result, rule, aligned)
            elif function in _ROW_MAJOR:
                tracer.layouts.note_row_major(result)


def _aligned(operand: Tensor | Pairs, is_complex: bool) -> Tensor:
    """Returns a view that has an axis for the parts of complex numbers only if the result has one."""
    if isinstance(operand, Pairs):
        return operand.parts if is_complex else operand.real
    return operand.unsqueeze(-1) if is_complex else operand


def require_viewable(tracer: Tracer, x: Tensor, wanted: Sizes) -> None:
    """Leaves the call to PyTorch, which raises its own error, if eager's strides allow no view with these sizes."""
    with suppress(DataDependentError):
        for condition in tracer.layouts.conditions_to_view(tracer.alias_of(x), wanted):
            if not guard(condition):
                raise RunEagerly("view() needs other strides than the tensor has in eager code")


def contiguous(x: Tensor, memory_format: Any = torch.contiguous_format) -> Tensor:
    if memory_format not in CHANNELS_LAST:
        return x.contiguous()
    if x.ndim != 4 + CHANNELS_LAST.index(memory_format):
        raise RuntimeError(f"required rank {4 + CHANNELS_LAST.index(memory_format)} tensor to use this memory format")
    return x.permute(order := channels_last(x.ndim)).contiguous().permute(inverse(order))
