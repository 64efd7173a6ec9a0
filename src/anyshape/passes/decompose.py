"""Replaces the operators that were recorded whole with what they are made of."""

from __future__ import annotations

from collections.abc import Callable

from anyshape.graph import Graph, Node, Tracer
from anyshape.graph.differentiation import tensors_for
from anyshape.ops import Pattern
from anyshape.ops.attention_training import DroppedAttention
from anyshape.ops.direct_convolution import directly
from anyshape.ops.fourier import Fourier
from anyshape.ops.quantization import Dequantize, Rotate
from anyshape.passes.group_norm import images_of_group_norms, standardise_by_channel
from anyshape.passes.packing import is_direct_convolution, is_packed_convolution
from anyshape.passes.rebuild import Rebuilder
from anyshape.shapes import ShapeEnvironment


def decompose(graph: Graph) -> Graph:
    if graph.is_on_gpu:
        graph = decompose_weights(graph)
    if graph.is_on_gpu and any(map(_has_no_gpu_kernel, graph.nodes)):
        graph = _decomposed(graph, _has_no_gpu_kernel)

    def is_direct(node: Node) -> bool:
        return not graph.is_on_gpu and is_direct_convolution(node)

    return _decomposed(graph, lambda node: is_direct(node) or _is_composite(node))


def decompose_weights(graph: Graph) -> Graph:
    """Turns the integer weights that no integer kernel has taken into floats."""

    def is_weight(node: Node) -> bool:
        return isinstance(node.primitive, Dequantize)

    return _decomposed(graph, is_weight) if any(map(is_weight, graph.nodes)) else graph


def _has_no_gpu_kernel(node: Node) -> bool:
    return isinstance(node.primitive, DroppedAttention | Fourier | Rotate)


def _is_composite(node: Node) -> bool:
    is_kept = is_packed_convolution(node) or isinstance(node.primitive, Dequantize)
    return node.primitive.pattern is Pattern.DECOMPOSED and not is_kept


def _decomposed(graph: Graph, is_chosen: Callable[[Node], bool]) -> Graph:
    rebuilder, images = Rebuilder(graph), {} if graph.is_on_gpu else images_of_group_norms(graph)
    # With no examples, a decomposition that asked a new question about sizes cannot guess.
    tracer = Tracer(ShapeEnvironment.without_examples((*graph.symbols, *graph.inner_symbols)), rebuilder.graph)
    with tracer.active():
        for old, node in zip(graph.nodes, rebuilder, strict=True):
            if old in images:
                tracer.line, image = node.at, tracer.tensor_of(rebuilder.new_value(images[old]))
                rebuilder.replace(tracer.value_of(standardise_by_channel(image, node.result.sizes, node.arg("eps"))))
            elif is_chosen(node):
                tracer.line = node.at
                rule = directly if not graph.is_on_gpu and is_direct_convolution(node) else node.primitive.decompose
                rebuilder.replace(tracer.value_of(rule(*tensors_for(node.args, tracer.tensor_of))))
    return rebuilder.graph
