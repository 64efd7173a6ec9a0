"""The grouped matmul of a mixture of experts: each run of rows meets only its own expert's weights."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import NotTranslated, ours, translates
from anyshape.graph import Tracer
from anyshape.graph.flow import Derivative, Gradients
from anyshape.graph.tracer import running_tracer
from anyshape.ops.joining import SliceScatter
from anyshape.ops.loops import Tensors, scan
from anyshape.ops.reading import ReadNumbers
from anyshape.ops.rules import require_floating, require_same_dtype
from anyshape.ops.views import Permute
from anyshape.shapes import eq, require
from anyshape.tensor import DType, Tensor


@translates("_grouped_mm")
def grouped_product(x: Tensor, weights: Tensor, ends: Tensor | None = None, *options: Any) -> Tensor:
    """Rows beyond the last end are zero. PyTorch leaves them unwritten."""
    is_batched = x.ndim == 3 and ends is None
    if any(option is not None for option in options) or weights.ndim != 3 or not (is_batched or x.ndim == 2):
        raise NotTranslated
    require_floating("grouped_mm", x)
    require_same_dtype("grouped_mm", x, weights)
    if is_batched:
        return x.bmm(weights)
    if ends is None or ends.ndim != 1 or ends.dtype is not DType.int32:
        raise NotTranslated
    message = "grouped_mm cannot multiply shapes {} and {} in {} groups"
    for fits in eq(x.sizes[1], weights.sizes[1]), eq(ends.sizes[0], weights.sizes[0]):
        require(fits, message, x.sizes, weights.sizes, ends.sizes[0])
    return _by_expert(x, weights, ends, _lies_transposed(weights))


def _by_expert(x: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    wide = x.to(x.dtype.arithmetic)

    def one_expert(carried: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        first, count = ReadNumbers.operator(items[0], "rows", x.sizes[0])
        own = wide.narrow(0, first, count)
        product = (items[1] @ own.mT).mT if is_transposed else own @ items[1]
        return [SliceScatter.operator(carried[0], product.to(x.dtype), 0, first, 1)], []

    matrices = (weights.mT if is_transposed else weights).to(wide.dtype)
    return scan(one_expert, [x.new_zeros([x.sizes[0], weights.sizes[2]])], [_runs(x, ends), matrices])[0][0]


def _runs(x: Tensor, ends: Tensor) -> Tensor:
    """Returns, for each expert, its first row and the number of its rows."""
    ends = ends.long().clamp(0, x.shape[0])
    starts = ours("cat")([ends.new_zeros([1]), ends[:-1]])
    return ours("stack")([starts, (ends - starts).clamp(0)], 1)


def note_derivative(tracer: Tracer, result: Tensor, x: Tensor, weights: Tensor, ends: Any = None, *_: None) -> None:
    """Registers the derivative, since a loop that reads its sizes from a tensor has no automatic one."""
    if ends is None:
        return
    reads, is_transposed = tracer.values((x, weights, ends)), _lies_transposed(weights)

    def backward(gradients: Gradients) -> Gradients:
        (gradient,), (x, weights, ends) = gradients, map(running_tracer().tensor_of, reads)
        assert gradient is not None
        sides = [side.to(side.dtype.arithmetic) for side in (x, gradient)]

        def one_expert(carried: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
            first, count = ReadNumbers.operator(items[0], "rows", x.sizes[0])
            inputs, outputs = (side.narrow(0, first, count) for side in sides)
            return [], [(inputs.mT @ outputs).to(x.dtype)]

        return [_by_expert(gradient, weights.mT, ends, not is_transposed), scan(one_expert, [], [_runs(x, ends)])[1][0]]

    tracer.flow.add(Derivative(reads[:2], [tracer.value_of(result)], backward, reads=reads))


def _lies_transposed(weights: Tensor) -> bool:
    """Returns whether the weights are a transpose. If so they go on the matmul's left, where they are read in place."""
    made_by = running_tracer().value_of(weights).node
    return made_by is not None and isinstance(made_by.primitive, Permute) and made_by.arg("axes") == (0, 2, 1)
