"""The part of a program that finds which tokens it has to compute, and moves tensors to and from just those."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyshape.graph import Tracer, Value
from anyshape.ops import PRIMITIVES
from anyshape.ops.assertions import CheckAll
from anyshape.ops.creation import Full, Iota, positions
from anyshape.ops.indexing import Take
from anyshape.ops.joining import SliceScatter
from anyshape.ops.pointwise import convert, mul, truncated_quotient
from anyshape.ops.reading import ReadNumbers
from anyshape.ops.reductions import largest_over, sum_over
from anyshape.ops.scatters import Scatter
from anyshape.ops.sequential import TruePositions
from anyshape.ops.views import Expand, Slice
from anyshape.ops.windows import Regroup
from anyshape.passes.padding.axes import Tokens, in_five
from anyshape.passes.padding.demand import Demand, Mixer
from anyshape.shapes import BindingPoint, Size, Symbol, product
from anyshape.shapes.polynomial_division import divide
from anyshape.tensor import DType, Sizes, Tensor, TensorType

regroup = Regroup.operator

# A key whose bias is this far below the best gets a weight of exactly zero, unless the scores are so large that float32
# cannot tell them apart to within 32.
_GAP = 2.0**29
_SHUT = 1.0  # A bias that is no further below zero masks nothing.
_INVERTED = (
    "the mask that `padding=` names must be zero at the padding, but this model attends only to where it is zero;"
    " compile a function that takes the opposite mask"
)


def broadcast_to(x: Tensor, sizes: Sequence[Size], tracer: Tracer) -> Tensor:
    """Broadcasts without running the shape rule, since the original graph has shown that the sizes fit."""
    kind = TensorType(tuple(sizes), x.dtype)
    return tracer.tensor_of(tracer.emit(PRIMITIVES[Expand.operator], (tracer.value_of(x), kind.sizes), kind))


class LiveTokens:
    """A packed tensor has the same axes as the padded one, with a batch of one and `count` positions."""

    def __init__(self, tracer: Tracer, demand: Demand, mask: Value, count: Symbol) -> None:
        self._tracer, self._extents, self.count = tracer, mask.sizes, count
        live = self._live(demand, tracer.tensor_of(mask) != 0)
        self.lengths = regroup(sum_over(convert(live, DType.int64), [1]), mask.sizes[:1])
        self.starts = self.lengths.cumsum(0) - self.lengths
        total = tracer.value_of(sum_over(self.lengths, [0]))
        tracer.append(PRIMITIVES[ReadNumbers.operator], (total, "count", None), binding_point=BindingPoint([count]))
        flat = TruePositions.operator(regroup(live, [product(mask.sizes)]), count)
        sequences = truncated_quotient(flat, mask.sizes[1])
        self._places = [sequences, flat - mul(sequences, mask.sizes[1])]
        ranks = Iota.operator(count) - Take.operator(self.starts, [sequences])
        self._by_rank = Scatter.operator(flat.new_zeros(mask.sizes), [sequences, ranks], self._places[1], None)

    def packed_sizes(self, sizes: Sizes, tokens: Tokens) -> Sizes:
        packed = list(sizes)
        factors: Sizes = 1, self.count
        for place, extent, factor in zip(tokens, self._extents, factors, strict=True):
            packed[place.axis] = divide(packed[place.axis], extent)[0] * factor
        return tuple(packed)

    def pack(self, x: Tensor, tokens: Tokens) -> Tensor:
        five, order = in_five(x.sizes, tokens, self._extents)
        rows = Take.operator(regroup(x, five).permute(order), self._places)
        return regroup(rows.movedim(0, 2 if order[0] == 1 else 1), self.packed_sizes(x.sizes, tokens))

    def unpack(self, x: Tensor, sizes: Sizes, tokens: Tokens) -> Tensor:
        """Returns a packed tensor in its padded shape, with zeros for the tokens that were skipped."""
        five, order = in_five(sizes, tokens, self._extents)
        axis, others = 2 if order[0] == 1 else 1, list(five[::2])
        rows = regroup(x, [*others[:axis], self.count, *others[axis:]]).movedim(axis, 0)
        padded = Scatter.operator(x.new_zeros([*self._extents, *others]), self._places, rows, None)
        return regroup(padded.permute([order.index(axis) for axis in range(5)]), sizes)

    def compact(self, bias: Tensor, rank: int) -> Tensor:
        """Returns the bias with the rows and columns of each sequence's live tokens moved to the front."""
        (batch, length), heads = self._extents, (*[1] * rank, *bias.sizes)[-rank + 1 : -2]
        sizes, ones = (batch, *heads, length, length), [1] * len(heads)
        queries, keys = (regroup(self._by_rank, (batch, *ones, *last)) for last in ((length, 1), (1, length)))
        leading = [positions(sizes, axis) for axis in range(rank - 2)]
        return Take.operator(broadcast_to(bias, sizes, self._tracer), [*leading, queries, keys])

    def _live(self, demand: Demand, real: Tensor) -> Tensor:
        tensor_of, wanted = self._tracer.tensor_of, real
        for node, flags, is_inverted in demand.gates:
            is_read = (tensor_of(flags) == 0) if is_inverted else (tensor_of(flags) != 0)
            wanted = wanted | self._any_in_token(is_read, node.result.sizes, demand.tokens[node.result])
        for node in demand.picks:
            if isinstance(node.primitive, Slice):
                start, length, step = node.args_named("start", "length", "step")
                wanted = SliceScatter.operator(wanted, wanted.new_ones([self._extents[0], length]), 1, start, step)
            else:
                indices = list(map(tensor_of, node.arg("indices")))
                marks = wanted.new_ones(node.result.sizes[: len(node.result.sizes) - len(node.arg("x").sizes) + 2])
                wanted = Scatter.operator(wanted, indices, marks, None)
        biases = {node: self._bias(mixer) for node, mixer in demand.mixers.items()}
        if biases:
            _refuse_inverted(real, next(iter(biases.values())) > -_SHUT)
        reaches = {node: _reaches(bias) for node, bias in biases.items()}
        for node, reach in reaches.items():
            if node not in demand.packed:
                wanted = wanted | regroup(largest_over(reach, [1]), self._extents)
        # A query that reads other tokens makes their queries count too. Rather than iterate, keep its whole sequence.
        live, (batch, length) = wanted, self._extents
        outwards = regroup(wanted, (batch, length, 1)) & ~regroup(wanted, (batch, 1, length))
        for node, reach in reaches.items():
            if node in demand.packed:
                live = live | regroup(largest_over(reach & outwards, [1, 2]), (batch, 1))
        return live

    def _any_in_token(self, flags: Tensor, sizes: Sizes, tokens: Tokens) -> Tensor:
        own = (*[1] * len(sizes), *flags.sizes)[-len(sizes) :]
        own = tuple(sizes[axis] if axis in tokens.axes else size for axis, size in enumerate(own))
        five, order = in_five(own, tokens, self._extents)
        by_token = regroup(broadcast_to(flags, own, self._tracer), five).permute(order)
        return regroup(largest_over(by_token, [2, 3, 4]), self._extents)

    def _bias(self, mixer: Mixer) -> Tensor:
        """Returns the attention's bias, with the axes `[batch, head, query, key]`."""
        tracer, value = self._tracer, mixer.bias
        if mixer.masking:
            given, value = value, tracer.emit(PRIMITIVES[Full.operator], (value.sizes, 0, value.dtype), value.type)
            for step in mixer.masking:
                args = tuple(value if argument is given else argument for argument in step.args)
                given, value = step.result, tracer.emit(step.primitive, args, step.result.type)
        (batch, length), result = self._extents, mixer.nodes[-1].result
        heads, queries = (*[1] * len(result.sizes), *value.sizes)[-len(result.sizes) + 1 : -2], result.sizes[-2]
        bias = broadcast_to(tracer.tensor_of(value), (batch, *heads, queries, length), tracer)
        return regroup(convert(bias, bias.dtype.arithmetic), (batch, product(heads), queries, length))


def _refuse_inverted(real: Tensor, is_open: Tensor) -> None:
    """With no real token, a model may still let each query see itself. Only seeing everything is suspect then."""

    def is_anywhere(flags: Tensor) -> Tensor:
        return regroup(largest_over(flags, [*range(flags.ndim)]), ())

    sees_real = is_anywhere(regroup(largest_over(is_open, [1, 2]), real.sizes) & real)
    sees_all = ~is_anywhere(~is_open) & (real.new_full((), real.sizes[1], dtype=DType.int64) > 1)
    is_inverted = is_anywhere(is_open) & ~sees_real & (is_anywhere(real) | sees_all)
    CheckAll.operator(~is_inverted, _INVERTED)


def _reaches(bias: Tensor) -> Tensor:
    """Returns, as `[batch, query, key]`, whether the query gives the key a nonzero weight in any head."""
    is_ruled_out = (bias == -math.inf) | (bias - largest_over(bias, [3]) <= -_GAP)
    return regroup(largest_over(~is_ruled_out, [1]), (bias.sizes[0], *bias.sizes[2:]))
