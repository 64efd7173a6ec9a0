"""`precision=`: replaces the weights of matmuls, convolutions and embeddings with integers and their scales.

The integers are computed from the weights by ordinary operators, so prepacking makes them again when a weight changes.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from anyshape.graph import Graph, Node, Tracer, Value
from anyshape.ops.convolution import Convolution
from anyshape.ops.indexing import Take
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import Convert, convert, where
from anyshape.ops.quantization import (
    LEVELS,
    LEVELS_IN_DEVIATION,
    LONGEST_SUM,
    ROTATED_MULTIPLE,
    WEIGHT_NORM,
    Dequantize,
    Precision,
    Rotate,
)
from anyshape.ops.views import Permute, Reshape, StrictReshape
from anyshape.ops.windows import Regroup
from anyshape.passes.packing import is_direct_convolution
from anyshape.passes.padding.axes import IDENTITIES
from anyshape.passes.rebuild import Rebuilder, foldable_nodes, foldable_values
from anyshape.passes.redundancy import remove_dead_code
from anyshape.shapes import ShapeEnvironment, symbols_of
from anyshape.tensor import DType, Tensor

_FEWEST_CHANNELS = 16  # On either side. With fewer, rounding the activations takes longer than the products.
_SMALLEST_TABLE = 1 << 18  # Elements. A smaller one saves no memory to speak of.
_VOCABULARY_RATIO = 16  # A layer with this many outputs for each input is taken for a vocabulary's head.
_LEAST_SCALE = 2.0**-126
_LEAST_SHARE = 1e-8  # Of an input's share of the rows' squares, where 1 is the average.
_MOST_CLIPPED = 0.6  # The highest level is at least this part of a row's largest element.


class Narrowed(NamedTuple):
    graph: Graph
    stored: dict[Value, str]  # A file holds these, by these names, in place of the weights that they are made from.


class _Source(NamedTuple):
    """A weight with its outputs on the first axis, once it has been transposed if need be."""

    value: Value
    is_transposed: bool = False


@dataclass
class _Layer:
    source: _Source
    outputs: int
    inputs: int
    family: Hashable  # The matmuls of one family read the same activations.
    is_table: bool = False
    bits: int = 8

    @property
    def is_rotated(self) -> bool:
        return self.bits < 16 and len(self.source.value.sizes) == 2 and self.inputs % ROTATED_MULTIPLE == 0


class _Integers(NamedTuple):
    values: Tensor
    scales: Tensor
    equalizer: Tensor | None


def narrow(graph: Graph, precision: Precision) -> Narrowed:
    layers, readers, left_wide = _find_layers(graph)
    families: dict[Hashable, list[_Layer]] = defaultdict(list)
    for layer in layers.values():
        families[layer.source if layer.is_table else layer.family].append(layer)
    early = dict.fromkeys(foldable_nodes(graph))  # Every sibling's weight must exist before the first sibling.
    rebuilder = Rebuilder(replace(graph, nodes=[node for node in graph.nodes if node not in early]))
    rebuilder.graph.nodes += early
    tracer = Tracer(ShapeEnvironment.without_examples((*graph.symbols, *graph.inner_symbols)), rebuilder.graph)
    integers: dict[_Source, _Integers] = {}
    with tracer.active():
        tracer.line = next(iter(readers)).at if readers else None
        for family in families.values():
            _choose_bits(family, int(precision.removeprefix("int")))
            integers.update(zip((layer.source for layer in family), _quantize(family, tracer), strict=True))
        for old, node in zip((node for node in graph.nodes if node not in early), rebuilder, strict=True):
            if old in readers:
                tracer.line = node.at
                rebuilder.replace(_read(node, integers[readers[old]], rebuilder, tracer))
        stored = {
            tracer.value_of(x): _name_of(source.value) + suffix
            for source, own in reversed(integers.items())
            for x, suffix in zip(own, ("", ".scales", ".equalizer"), strict=True)
            if x is not None
        }
    remarks = (*graph.remarks, *_remarks(list(layers.values()), left_wide, precision))
    narrowed = replace(remove_dead_code(rebuilder.graph), remarks=remarks)
    read = narrowed.read_counts()  # A table that is only looked up has no use for its equalizer.
    return Narrowed(narrowed, {value: name for value, name in reversed(stored.items()) if value in read})


def _find_layers(graph: Graph) -> tuple[dict[_Source, _Layer], dict[Node, _Source], dict[Value, str]]:
    """Returns the layers to narrow, the nodes that read them, and why each other layer is left as it is."""
    fixed, from_weights = foldable_values(graph), foldable_values(replace(graph, unfoldable=set()))
    layers: dict[_Source, _Layer] = {}
    readers: dict[Node, _Source] = {}
    left_wide: dict[Value, str] = {}
    for node in graph.nodes:
        layer = _layer_of(node)
        if layer is None or layer.source.value not in from_weights or node.result in from_weights:
            continue
        if reason := _obstacle(node, layer) if layer.source.value in fixed else "writes to them cannot be noticed":
            left_wide[layer.source.value] = reason
        else:
            layers.setdefault(layer.source, layer).is_table |= layer.is_table
            readers[node] = layer.source
    return layers, readers, left_wide


def _layer_of(node: Node) -> _Layer | None:
    if isinstance(node.primitive, Matmul) and len(node.arg("right").sizes) == 2:
        source = _source_of(node.arg("right"), is_transposed=True)
    elif isinstance(node.primitive, Take) and len(node.source.sizes) == 2 and len(node.arg("indices")) == 1:
        source = _source_of(node.source, is_transposed=False)
    elif isinstance(node.primitive, Convolution):
        source = _Source(node.arg("weight"))
    else:
        return None
    sizes = [size for size in source.value.sizes[:: -1 if source.is_transposed else 1] if isinstance(size, int)]
    if symbols_of(*source.value.sizes) or not node.result.dtype.is_floating_point:
        return None
    outputs, inputs, is_matmul = sizes[0], math.prod(sizes[1:]), isinstance(node.primitive, Matmul)
    is_table = isinstance(node.primitive, Take) or (is_matmul and outputs >= _VOCABULARY_RATIO * inputs)
    is_table &= outputs * inputs >= _SMALLEST_TABLE
    if isinstance(node.primitive, Take) and not is_table:
        return None
    return _Layer(source, outputs, inputs, (_activations_of(node), inputs) if is_matmul else source, is_table)


def _source_of(matrix: Value, is_transposed: bool) -> _Source:
    while (node := matrix.node) and node.operands and len(node.operands[0].sizes) == 2:
        if isinstance(node.primitive, Permute):
            is_transposed ^= node.arg("axes") == (1, 0)
        elif not (_keeps_numbers(node) and node.source.sizes == matrix.sizes):
            break
        matrix = node.source
    return _Source(matrix, is_transposed)


def _activations_of(matmul: Node) -> Value:
    x: Value = matmul.arg("left")
    while x.node and _keeps_numbers(x.node):
        x = x.node.source
    return x


def _keeps_numbers(node: Node) -> bool:
    if isinstance(node.primitive, Convert):
        return node.source.dtype.is_floating_point and node.result.dtype is node.source.dtype.arithmetic
    return isinstance(node.primitive, (Reshape, StrictReshape, *IDENTITIES))


def _obstacle(node: Node, layer: _Layer) -> str | None:
    is_convolution = isinstance(node.primitive, Convolution)
    if node.result.dtype is DType.float64:
        return "they are float64"
    if is_convolution and node.arg("groups") != 1:
        return "they are convolutions in groups"
    channels = node.arg("weight").sizes[1] if is_convolution else layer.inputs
    if min(channels, layer.outputs) < _FEWEST_CHANNELS or is_direct_convolution(node) or 0 in node.result.sizes:
        return f"they have fewer than {_FEWEST_CHANNELS} inputs or outputs"
    return f"their sums have over {LONGEST_SUM:,} terms" if layer.inputs > LONGEST_SUM else None


def _choose_bits(family: Sequence[_Layer], wanted: int) -> None:
    """A layer much smaller than its siblings, as grouped keys and values are, gains most from its bits."""
    most = max(layer.outputs for layer in family)
    for layer in family:
        layer.bits = wanted
        if wanted == 4 and (layer.is_table or not layer.is_rotated or 2 * layer.outputs <= most):
            layer.bits = 8


def _quantize(family: Sequence[_Layer], tracer: Tracer) -> Iterator[_Integers]:
    weights = [_with_inputs_last(layer.source, tracer) for layer in family]
    if not family[0].is_rotated:
        yield from (_Integers(*_rounded(x, layer), None) for x, layer in zip(weights, family, strict=True))
    elif family[0].is_table:  # Programs that only look rows up must get the same integers as those that multiply.
        yield _Integers(*_rounded(Rotate.operator(weights[0]), family[0]), weights[0].new_ones(family[0].inputs))
    else:
        equalizer = _equalizer(weights, family[0].inputs / sum(layer.outputs for layer in family))
        for weight, layer in zip(weights, family, strict=True):
            yield _Integers(*_rounded(Rotate.operator(weight / equalizer), layer), equalizer)


def _with_inputs_last(source: _Source, tracer: Tracer) -> Tensor:
    weight = convert(tracer.tensor_of(source.value), DType.float32)
    if weight.ndim > 2:
        return weight.movedim(1, -1)
    return weight.T if source.is_transposed else weight


def _equalizer(weights: Sequence[Tensor], inputs_for_output: float) -> Tensor:
    """Returns how much the outputs depend on each input. Activations are multiplied by it, and weights divided.

    Each rotated activation is then as large as its part in the result, whatever the data is.
    """
    totals = []
    for weight in weights:
        squares = weight * weight
        shares = squares / squares.sum(1, keepdim=True)
        totals.append(where(shares == shares, shares, shares.new_zeros(())).sum(0))
    return (sum(totals[1:], totals[0]) * inputs_for_output + _LEAST_SHARE).sqrt()


def _rounded(weight: Tensor, layer: _Layer) -> tuple[Tensor, Tensor]:
    """Returns the integers, and the scale of each output."""
    rows = Regroup.operator(weight, (layer.outputs, layer.inputs))
    peaks = rows.abs().amax(1, keepdim=True).clamp(min=_LEAST_SCALE)
    if layer.bits == 8:
        scales = peaks / 127
    else:
        relative = rows / peaks
        norms = (relative * relative).sum(1, keepdim=True).sqrt()
        if layer.bits == 16:  # Rounding adds up to a half to each element.
            scales = peaks * (norms / (WEIGHT_NORM - math.sqrt(layer.inputs) / 2))
        else:
            scales = peaks * (norms / (math.sqrt(layer.inputs) * LEVELS_IN_DEVIATION)).clamp(min=_MOST_CLIPPED / 127)
    scales = scales.clamp(min=_LEAST_SCALE)
    if layer.bits == 4:
        low, high = map(_nearest_level, (rows / scales).chunk(2, 1))
        values = convert(low + high * len(LEVELS), DType.uint8)
    else:
        dtype = DType.int16 if layer.bits == 16 else DType.int8
        values = Regroup.operator(convert((rows / scales).round(), dtype), weight.sizes)
    return values, Regroup.operator(scales, (layer.outputs,))


def _nearest_level(x: Tensor) -> Tensor:
    magnitude, middle = x.abs(), len(LEVELS) // 2
    steps = [convert(magnitude > (low + high) / 2, x.dtype) for low, high in pairwise(LEVELS[middle:])]
    beyond = sum(steps[1:], steps[0])
    return where(x < 0, (middle - 1) - beyond, beyond + middle)


def _read(node: Node, integers: _Integers, rebuilder: Rebuilder, tracer: Tracer) -> Value:
    if isinstance(node.primitive, Take):
        indices = [tracer.tensor_of(index) for index in node.arg("indices")]
        values, scales = (Take.operator(x, indices) for x in integers[:2])
        rows = convert(values, DType.float32) * Regroup.operator(scales, (*scales.sizes, 1))
        rows = rows if integers.equalizer is None else Rotate.operator(rows)
        return tracer.value_of(convert(rows, node.result.dtype))
    weight = Dequantize.operator(*integers)
    axes = (1, 0) if isinstance(node.primitive, Matmul) else (0, weight.ndim - 1, *range(1, weight.ndim - 1))
    operand = rebuilder.emit(Permute, tracer.value_of(weight), axes)
    return rebuilder.emit(node.primitive, node.source, operand, *node.options[1:], kind=node.result.type)


def _remarks(layers: Sequence[_Layer], left_wide: dict[Value, str], precision: str) -> Iterator[str]:
    kinds: dict[str, list[Value]] = defaultdict(list)
    for layer in layers:
        kinds[f"are int{layer.bits}"].append(layer.source.value)
    for weight, reason in left_wide.items():
        kinds[f"stay as they are, since {reason}"].append(weight)
    if not kinds:
        yield f"precision={precision!r} narrows nothing, since no matmul, convolution or embedding has a weight"
    for kind, weights in kinds.items():
        count = sum(math.prod(size for size in weight.sizes if isinstance(size, int)) for weight in weights)
        names = Counter(re.sub(r"(?<=[.\[])\d+(?=[.\]])", "*", _name_of(weight)) for weight in weights)
        listed = ", ".join(name if times == 1 else f"{name} ({times})" for name, times in names.items())
        yield f"{count:,} weights {kind}: {listed}"


def _name_of(weight: Value) -> str:
    while weight.node and weight.node.operands:
        weight = weight.node.operands[0]
    return weight.name or "constant"
