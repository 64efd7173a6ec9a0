"""Finds the values of which only some tokens are ever needed.

It proves nothing about masks. It notes what decides which tokens are read, and the program works that out at each call.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anyshape.graph import Graph, Node, Value
from anyshape.ops import Pattern
from anyshape.ops.attention import Attention, WrittenOutAttention
from anyshape.ops.indexing import Take
from anyshape.ops.matmul import Matmul
from anyshape.ops.normalisation import Softmax
from anyshape.ops.pointwise import Convert, Where, add, div, maximum, mul, sub
from anyshape.ops.views import Slice
from anyshape.passes.padding.axes import IDENTITIES, LEADING, Source, Tokens, follow_tokens, is_row_wise
from anyshape.shapes.bounds import bounds


class Mixer(NamedTuple):
    """Attention, whole or spelled out: each query reads the keys and values that its bias does not rule out."""

    nodes: list[Node]  # The last gives its result.
    query: Value
    keys: tuple[Value, Value]  # The keys and the values.
    bias: Value  # If it is spelled out, the scores, and `masking` makes the bias from zeros in their place.
    masking: list[Node]


class Gate(NamedTuple):
    """A reader that needs only the tokens where `flags` is not zero, or else only those where it is."""

    node: Node
    flags: Value
    is_inverted: bool


class Demand:
    def __init__(self, graph: Graph, mask: Value, source: Value) -> None:
        self._mask, self._at_entry = mask, set(graph.symbols)
        self.tokens = follow_tokens(graph.nodes, source)
        self._readers = graph.read_counts()
        self._from_mask = {mask}
        self.early = {*graph.inputs, *graph.weights}  # What can be known before the first product.
        self.early_nodes: dict[Node, None] = {}
        self._outside_loops: set[Node] = set()
        self._classify(graph)

        self.packed: set[Node] = set()
        self.mixers: dict[Node, Mixer] = {}
        self.gates: list[Gate] = []
        self.picks: list[Node] = []  # Slices and subscripts of the tokens.
        self.obstacles: list[Node] = []  # Readers of every token of a value that could otherwise be packed.
        self._needed_whole = set(graph.outputs)
        inside_mixers: set[Node] = set()
        for node in reversed(graph.nodes):
            if node not in inside_mixers:
                self._visit(node)
                inside_mixers.update(self.mixers[node].nodes if node in self.mixers else ())

    def _classify(self, graph: Graph) -> None:
        depth = 0
        for node in graph.nodes:
            depth += node.change_of_depth
            if not self._from_mask.isdisjoint(node.operands):
                self._from_mask.update(node.results)
            is_early = not depth and self.early.issuperset(node.operands) and node.symbols <= self._at_entry
            if is_early and node.primitive.pattern is Pattern.CHECK:
                self.early_nodes[node] = None
            if depth or node.has_effect:
                continue
            self._outside_loops.add(node)
            is_product = isinstance(node.primitive, Matmul | Attention) and node.result in self.tokens
            if is_early and not is_product:
                self.early_nodes[node] = None
                self.early.add(node.result)

    def _visit(self, node: Node) -> None:
        is_candidate = node in self._outside_loops and node.result not in self.early
        may_pack = is_candidate and node.result in self.tokens and node.result not in self._needed_whole
        whole = node.operands
        if is_candidate and (mixer := self._as_mixer(node)):
            self.mixers[node] = mixer
            if may_pack and self._is_by_heads(node.result, -2):
                self.packed.add(node)
            whole = [] if node in self.packed else [mixer.query]
        elif may_pack and is_row_wise(node, self.tokens[node.result]):
            self.packed.add(node)
            whole = node.operands[1:] if isinstance(node.primitive, Matmul) else []
        elif is_candidate and (gate := self._as_gate(node)):
            self.gates.append(gate)
            other = node.arg("x" if gate.is_inverted else "other") if isinstance(node.primitive, Where) else None
            whole = [other] if isinstance(other, Value) else []
        elif is_candidate and self._is_pick(node):
            self.picks.append(node)
            whole = node.operands[1:]
        is_cause = not node.results or self._needed_whole.isdisjoint(node.results) or not self._passes_on(node)
        if is_cause and any(x in self.tokens and x not in self.early for x in whole):
            self.obstacles.append(node)
        self._needed_whole.update(whole)

    def _passes_on(self, node: Node) -> bool:
        """Whether the node needs every token only because its own reader does."""
        tokens = self.tokens.get(node.results[0]) if node in self._outside_loops else None
        return tokens is not None and (node in self.mixers or is_row_wise(node, tokens))

    def _is_mask(self, value: object) -> bool:
        return isinstance(value, Value) and value in self.early and value in self._from_mask

    def _as_gate(self, node: Node) -> Gate | None:
        if node.result not in self.tokens:
            return None
        if isinstance(node.primitive, Where) and self._is_mask(condition := node.arg("condition")):
            return Gate(node, condition, is_inverted=node.arg("x") not in self.tokens or node.arg("x") in self.early)
        flags = list(filter(self._is_mask, node.args)) if node.primitive.operator is mul else []
        return Gate(node, flags[0], is_inverted=False) if flags else None

    def _is_pick(self, node: Node) -> bool:
        tokens = self.tokens.get(node.operands[0]) if node.operands else None
        if tokens and isinstance(node.primitive, Slice):
            x, axis, length = node.args_named("x", "axis", "length")
            is_positions = tokens.position == Source(axis) and x.sizes[axis] == self._mask.sizes[1]
            return is_positions and bounds(length)[1] < math.inf and node.symbols <= self._at_entry
        indices = node.arg("indices") if isinstance(node.primitive, Take) and tokens == LEADING else ()
        return len(indices) == 2 and node.arg("x").sizes[:2] == self._mask.sizes and self.early.issuperset(indices)

    def _as_mixer(self, node: Node) -> Mixer | None:
        if isinstance(node.primitive, Attention):
            query, key, value, bias = node.args_named("query", "key", "value", "bias")
            is_masked = self._is_mask(bias) and self.early.issuperset(node.operands[3:])
            is_masked &= isinstance(node.primitive, WrittenOutAttention) or not node.arg("is_causal")
            mixer = Mixer([node], query, (key, value), bias, []) if is_masked else None
            key_axis = -2
        else:
            mixer, key_axis = self._as_spelled_out_mixer(node), -1
        if mixer is None:
            return None
        (key, value), rank = mixer.keys, len(node.result.sizes)
        is_plain = self._is_by_heads(key, key_axis) and self._is_by_heads(value, -2)
        has_same_rank = all(len(x.sizes) == rank for x in (mixer.query, key, value))
        return mixer if is_plain and has_same_rank and node.result.sizes[0] == key.sizes[0] else None

    def _is_by_heads(self, x: Value, axis: int) -> bool:
        """Whether the batch is its first axis and the positions are that one, with nothing merged into either."""
        is_placed = len(x.sizes) > 2 and self.tokens.get(x) == Tokens(Source(0), Source(len(x.sizes) + axis))
        return is_placed and (x.sizes[0], x.sizes[axis]) == self._mask.sizes

    def _as_spelled_out_mixer(self, last: Node) -> Mixer | None:
        """Matches `softmax(f(query @ keys)) @ values`, where `f` ends by applying the mask."""
        if not isinstance(last.primitive, Matmul):
            return None
        chain = [last]
        while len(chain) == 1 or not isinstance(chain[-1].primitive, Matmul):
            operands = chain[-1].operands
            dynamic = operands[:1] if len(chain) == 1 else [x for x in operands if x not in self.early]
            earlier = dynamic[0].node if len(dynamic) == 1 and self._readers[dynamic[0]] == 1 else None
            if earlier is None or earlier not in self._outside_loops:
                return None
            chain.append(earlier)
        first, *middle = chain[:0:-1]
        while middle and isinstance(middle[-1].primitive, (Convert, *IDENTITIES)):
            middle.pop()
        if not middle or not isinstance(middle[-1].primitive, Softmax):
            return None
        *steps, softmax = middle
        is_pointwise = all(
            x.primitive.pattern is Pattern.POINTWISE and x.result.sizes == first.result.sizes for x in steps
        )
        masking: list[Node] = []
        while steps and self._keeps_gaps(steps[-1]):
            masking.insert(0, steps.pop())
        is_masked = any(self._is_mask(x) for step in masking for x in step.operands)
        if not is_pointwise or not is_masked or softmax.arg("axes") != (len(last.result.sizes) - 1,):
            return None
        keys = first.arg("right"), last.arg("right")
        return Mixer(chain[::-1], first.arg("left"), keys, (steps or [first])[-1].result, masking)

    def _keeps_gaps(self, step: Node) -> bool:
        """Whether applying this step to scores of zero shows which scores it masks out."""
        operator = step.primitive.operator
        if operator in (mul, div):
            factor = step.arg("other")
            return isinstance(factor, int | float) and abs(math.log2(abs(factor) or math.inf)) <= 10
        return operator in (add, sub, maximum) or isinstance(step.primitive, Where | Convert)
