"""Runs the work on each token only for the tokens that some result depends on. No result changes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from anyshape.graph import Graph, Node, Tracer, Value, map_values
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.attention import Attention, WrittenOutAttention
from anyshape.ops.matmul import Matmul
from anyshape.ops.unpadding import DeclarePadding, RaggedAttention, RaggedWrittenOutAttention
from anyshape.ops.views import Expand, Reshape, StrictReshape
from anyshape.passes.loops import hoist_invariants
from anyshape.passes.padding.axes import Tokens
from anyshape.passes.padding.demand import Demand, Mixer
from anyshape.passes.padding.liveness import LiveTokens, broadcast_to
from anyshape.passes.redundancy import remove_dead_code, share_common_subexpressions
from anyshape.passes.simplify import simplify
from anyshape.shapes import ShapeEnvironment, product, symbol
from anyshape.tensor import TensorType

_COUNT = symbol("count(unpadded tokens)")
_MOST_OBSTACLES_NAMED = 3


def skip_padding(graph: Graph) -> Graph:
    declared = [node for node in graph.nodes if isinstance(node.primitive, DeclarePadding)]
    if not declared:
        return graph
    graph = replace(graph, nodes=[node for node in graph.nodes if node not in declared])
    mask, source = declared[0].args_named("mask", "tokens")
    has_tokens_to_skip = product(mask.sizes) not in (0, 1)  # A lone token's axes look like ones that are broadcast.
    if graph.is_on_gpu or not has_tokens_to_skip or not {mask, source} <= set(graph.inputs):
        return replace(graph, remarks=(*graph.remarks, "padding is not skipped" + " on a GPU" * graph.is_on_gpu))
    graph = remove_dead_code(share_common_subexpressions(simplify(hoist_invariants(graph))))
    demand = Demand(graph, mask, source)
    mixing = {node for mixer in demand.mixers.values() for node in mixer.nodes}
    products = {node for node in graph.nodes if isinstance(node.primitive, Matmul) and node.result in demand.tokens}
    skipping, layers = len((products - mixing) & demand.packed), len(products - mixing)
    remarks = [f"padding is skipped in {skipping} of the {layers} matmuls over tokens", *_obstacles(demand)]
    if skipping and products & mixing:
        remarks.append("attention that is spelled out is left padded, since it could not be fused")
    return replace(_Packer(graph, demand, mask).graph if skipping else graph, remarks=(*graph.remarks, *remarks))


def _obstacles(demand: Demand) -> list[str]:
    places = (f"`{node.primitive}`{f' at {node.at.short}' if node.at else ''}" for node in demand.obstacles)
    named = list(dict.fromkeys(places))[:_MOST_OBSTACLES_NAMED]
    return [f"what leads to {place} is left padded, since it may read masked positions" for place in named]


class _Packer:
    def __init__(self, graph: Graph, demand: Demand, mask: Value) -> None:
        self.graph, self._demand = replace(graph, nodes=[]), demand
        environment = ShapeEnvironment.without_examples((*graph.symbols, *graph.inner_symbols, _COUNT))
        self._tracer = tracer = Tracer(environment, self.graph)
        self._padded: dict[Value, Value] = {}
        self._packed: dict[Value, Value] = {}
        inside_mixers = {node for mixer in demand.mixers.values() for node in mixer.nodes[:-1]}
        with tracer.active():
            self.graph.nodes += demand.early_nodes
            self._live = LiveTokens(tracer, demand, mask, _COUNT)
            for node in graph.nodes:
                tracer.line = node.at
                if node in demand.mixers:
                    self._mix(demand.mixers[node])
                elif node in demand.packed:
                    self._packed[node.result] = self._on_rows(node, demand.tokens[node.result])
                elif node not in demand.early_nodes and node not in inside_mixers:
                    self._copy(node)
            self.graph.outputs = list(map(self._as_padded, graph.outputs))

    def _copy(self, node: Node) -> None:
        args, kinds = map_values(node.args, self._as_padded), (result.type for result in node.results)
        copy = self._tracer.append(node.primitive, args, *kinds, binding_point=node.binding_point)
        self._padded.update(zip(node.results, copy.results, strict=True))

    def _as_padded(self, value: Value) -> Value:
        if value in self._padded or value not in self._packed:
            return self._padded.get(value, value)
        packed = self._tracer.tensor_of(self._packed[value])
        return self._tracer.value_of(self._live.unpack(packed, value.sizes, self._demand.tokens[value]))

    def _as_packed(self, value: Value, result: Value, tokens: Tokens) -> Value:
        """Returns the packed form of an operand that is broadcast to `result`, whose token axes are `tokens`."""
        if value in self._packed:
            return self._packed[value]
        own = (*[1] * len(result.sizes), *value.sizes)[-len(result.sizes) :]
        if all(own[axis] == 1 for axis in tokens.axes):
            return self._as_padded(value)
        sizes = [result.sizes[axis] if axis in tokens.axes else size for axis, size in enumerate(own)]
        spread = broadcast_to(self._tracer.tensor_of(self._as_padded(value)), sizes, self._tracer)
        return self._tracer.value_of(self._live.pack(spread, tokens))

    def _own_rows(self, value: Value) -> Value:
        return self._as_packed(value, value, self._demand.tokens[value])

    def _on_rows(self, node: Node, tokens: Tokens) -> Value:
        kind = TensorType(self._live.packed_sizes(node.result.sizes, tokens), node.result.dtype)
        args: tuple[Any, ...]
        if node.primitive.pattern in (Pattern.POINTWISE, Pattern.CONCATENATE):
            args = map_values(node.args, lambda x: self._as_packed(x, node.result, tokens))
        elif isinstance(node.primitive, Reshape | StrictReshape | Expand):
            args = self._own_rows(node.arg("x")), kind.sizes
        else:
            args = self._own_rows(node.source), *map_values(node.options, self._as_padded)
        return self._tracer.emit(node.primitive, args, kind)

    def _mix(self, mixer: Mixer) -> None:
        last, tracer, live = mixer.nodes[-1], self._tracer, self._live
        operands, heads = (mixer.query, *mixer.keys), last.result.sizes[:-2]
        is_ragged = isinstance(last.primitive, Attention) and all(x.sizes[:-2] == heads for x in operands)
        rank, is_written_out = len(last.result.sizes), isinstance(last.primitive, WrittenOutAttention)
        if is_written_out:
            of_scale = ((1,) * rank + last.arg("scale").sizes)[-rank:]
            is_ragged &= of_scale[0] == of_scale[-2] == of_scale[-1] == 1

        def compact(x: Value | None) -> Value | None:
            return x and tracer.value_of(live.compact(tracer.tensor_of(x), rank))

        if is_ragged and last in self._demand.packed:
            args = *map(self._own_rows, operands), compact(mixer.bias), *tracer.values((live.starts, live.lengths))
            args += (last.arg("scale"), compact(last.arg("hidden"))) if is_written_out else (last.arg("scale"),)
            ragged = RaggedWrittenOutAttention if is_written_out else RaggedAttention
            kind = TensorType(live.packed_sizes(last.result.sizes, self._demand.tokens[last.result]), last.result.dtype)
            self._packed[last.result] = tracer.emit(PRIMITIVES[ragged.operator], args, kind)
        else:
            for node in mixer.nodes:
                self._copy(node)
