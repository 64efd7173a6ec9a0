"""Recognises attention that is written out as a matmul, a softmax and a matmul, so that its scores are never stored."""

from __future__ import annotations

from typing import Any

from anyshape.graph import Graph, Node, Value
from anyshape.ops import PRIMITIVES
from anyshape.ops.attention import WrittenOutAttention
from anyshape.ops.creation import Full
from anyshape.ops.matmul import Matmul
from anyshape.ops.normalisation import Softmax
from anyshape.ops.pointwise import Convert, Where, add, div, mul, sub
from anyshape.ops.views import Expand, Permute, Reshape, StrictReshape
from anyshape.ops.windows import Regroup
from anyshape.passes.matmuls import last_two_swapped
from anyshape.passes.padding.axes import IDENTITIES, sizes_of
from anyshape.passes.rebuild import Rebuilder, foldable_values
from anyshape.passes.redundancy import remove_dead_code
from anyshape.shapes import simplify
from anyshape.tensor import DType, Sizes, TensorType

_MOVES = (Reshape, StrictReshape, Expand, Convert, *IDENTITIES)


def recognise_attention(graph: Graph) -> Graph:
    if graph.is_on_gpu or not any(isinstance(node.primitive, Softmax) for node in graph.nodes):
        return graph
    graph = remove_dead_code(graph)  # Models often return the weights to a caller that ignores them.
    chains = _chains(graph)
    if not chains:
        return graph
    rebuilder = Rebuilder(graph)
    for old, _ in zip(graph.nodes, rebuilder, strict=True):
        if old in chains:
            rebuilder.replace(_Attention(rebuilder, chains[old]).result)
    return remove_dead_code(rebuilder.graph)


def _chains(graph: Graph) -> dict[Node, list[Node]]:
    """Returns the nodes from each attention's first matmul to its last, by the last."""
    readers, fixed = graph.read_counts(), foldable_values(graph)
    chains: dict[Node, list[Node]] = {}
    unfinished: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.change_of_depth:  # No work may move into a loop or a branch.
            unfinished.clear()
        scores = [x for x in node.operands if x in unfinished and readers[x] == 1]
        chain = unfinished[scores[0]] if scores else []
        has_softmax = any(isinstance(step.primitive, Softmax) for step in chain)
        if isinstance(node.primitive, Matmul):
            if node.arg("right") in fixed:  # A product with a prepacked weight is quicker.
                continue
            if has_softmax and scores[0] is node.arg("left"):
                chains[node] = [*chain, node]
            else:
                unfinished[node.result] = [node]
        elif chain and _continues(node, scores[0], has_softmax):
            unfinished[node.result] = [*chain, node]
    return chains


def _continues(node: Node, scores: Value, has_softmax: bool) -> bool:
    """Whether the kernel can apply the node to each score. It does not repeat roundings to half precision."""
    if len(node.results) != 1 or node.result.dtype is not scores.dtype:
        return False
    kept = slice(-2 if isinstance(node.primitive, Reshape | StrictReshape) else None, None)
    if sizes_of(node.result)[kept] != sizes_of(scores)[kept]:
        return False
    if isinstance(node.primitive, Permute):
        return node.arg("axes") == tuple(range(len(scores.sizes)))
    if isinstance(node.primitive, _MOVES) or has_softmax:
        return isinstance(node.primitive, _MOVES)
    if isinstance(node.primitive, Softmax):
        return node.arg("axes") == (len(scores.sizes) - 1,)
    if isinstance(node.primitive, Where):
        return isinstance(node.arg("condition"), Value)
    operator = node.primitive.operator
    return operator in (add, mul) or (operator in (sub, div) and node.arg("x") is scores)


class _Attention:
    """Folds the steps of a chain into scores of the form `where(hidden, bias, query @ keys * scale + bias)`."""

    def __init__(self, rebuilder: Rebuilder, chain: list[Node]) -> None:
        first, *steps, last = chain
        self._rebuilder, self._dtype, scores = rebuilder, first.result.dtype, first.result
        self._query, self._keys = map(rebuilder.new_value, first.operands)
        self._scale = self._tensor(1)
        self._bias: Value | None = None
        self._hidden: Value | None = None
        for step in steps:
            if not isinstance(step.primitive, (Softmax, Permute, *_MOVES)):
                self._apply(step, scores)
            elif sizes_of(step.result) != sizes_of(scores):
                self._regroup(scores.sizes[:-2], step.result.sizes[:-2])
            scores = step.result
        key, value = rebuilder.emit(Permute, self._keys, last_two_swapped(self._keys)), last.arg("right")
        args = self._query, key, rebuilder.new_value(value), self._bias, self._scale, self._hidden
        self.result = rebuilder.emit(WrittenOutAttention, *args, kind=last.result.type)

    def _apply(self, step: Node, scores: Value) -> None:
        operator, other = step.primitive.operator, self._tensor(next(x for x in step.args[::-1] if x is not scores))
        if isinstance(step.primitive, Where):
            bias, condition = self._bias or self._tensor(0), self._rebuilder.new_value(step.arg("condition"))
            hidden, always = self._hidden or self._tensor(False, DType.bool), self._tensor(True, DType.bool)
            order = 1 if step.arg("other") is scores else -1
            self._bias = self._pointwise(operator, step, condition, *(other, bias)[::order])
            self._hidden = self._pointwise(operator, step, condition, *(always, hidden)[::order])
        elif operator in (mul, div):
            self._scale = self._pointwise(operator, step, self._scale, other)
            self._bias = self._bias and self._pointwise(operator, step, self._bias, other)
        elif self._bias or operator is sub:
            self._bias = self._pointwise(operator, step, self._bias or self._tensor(0), other)
        else:
            self._bias = other

    def _regroup(self, old: Sizes, new: Sizes) -> None:
        """Follows a reshape of the leading axes, as from `[batch * heads]` to `[batch, heads]`."""

        def moved(x: Value) -> Value:
            last = (1, 1, *x.sizes)[-2:]
            if all(size == 1 for size in x.sizes[:-2]):
                return self._rebuilder.emit(Regroup, x, last)
            whole = self._rebuilder.emit(Expand, x, (*old, *last), kind=TensorType((*old, *last), x.dtype))
            return self._rebuilder.emit(Regroup, whole, (*new, *last))

        self._query, self._keys, self._scale = map(moved, (self._query, self._keys, self._scale))
        self._bias, self._hidden = (x and moved(x) for x in (self._bias, self._hidden))

    def _tensor(self, operand: Any, dtype: DType | None = None) -> Value:
        dtype = dtype or self._dtype
        if not isinstance(operand, Value):
            return self._rebuilder.emit(Full, (), operand, dtype)
        value = self._rebuilder.new_value(operand)
        return value if value.dtype is dtype else self._rebuilder.emit(Convert, value, dtype)

    def _pointwise(self, operator: Any, step: Node, *operands: Value) -> Value:
        """Each operand broadcasts to the step's result, so no shape rule has to prove that they fit together."""
        whole, rank = step.result.sizes, max(len(x.sizes) for x in operands)
        by_axis = zip(*(((1,) * rank + x.sizes)[len(x.sizes) :] for x in operands), strict=True)
        sizes = []
        for of_scores, own in zip(whole[len(whole) - rank :], by_axis, strict=True):
            distinct = {simplify(size): size for size in own if size != 1}
            sizes.append(of_scores if len(distinct) > 1 else next(iter(distinct.values()), 1))
        kind = TensorType(tuple(sizes), operands[-1].dtype)
        return self._rebuilder.emit(PRIMITIVES[operator], *operands, kind=kind)
