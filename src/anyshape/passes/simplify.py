"""Local rewrites: constant folding, and views that undo or extend each other. Each makes the graph smaller."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.graph import Graph, Node, Value, map_values
from anyshape.ops import Pattern
from anyshape.ops.creation import Full
from anyshape.ops.joining import SliceScatter
from anyshape.ops.views import Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.ops.windows import Regroup
from anyshape.passes.rebuild import Rebuilder
from anyshape.shapes import product
from anyshape.shapes.arguments import is_symbolic
from anyshape.tensor import convert_array


def simplify(graph: Graph) -> Graph:
    rebuilder = Rebuilder(graph)
    for node in rebuilder:
        for rule in (fold_constants, merge_reshapes, merge_permutes, drop_idle_view, drop_hidden_base, read_back_patch):
            if (value := rule(node, rebuilder)) is not None:
                rebuilder.replace(value)
                break
    return rebuilder.graph


def fold_constants(node: Node, rebuilder: Rebuilder) -> Value | None:
    """A view of a filled tensor is filled, and so is a pointwise function of filled tensors."""
    fills = {operand: _fill_of(operand) for operand in node.operands}
    if not fills or any(fill is None for fill in fills.values()):
        return None
    if node.primitive.pattern is Pattern.VIEW:
        fill = fills[node.source]
    elif node.primitive.pattern is Pattern.POINTWISE and not is_symbolic(node.args):
        # One element stands for all, at a rank that keeps its standing in dtype promotion.
        samples = map_values(node.args, lambda x: convert_array(fills[x], x.dtype).reshape([1] * len(x.sizes)))
        with np.errstate(all="ignore"):
            fill = convert_array(node.primitive.reference(node.result.type, *samples), node.result.dtype).item()
    else:
        return None
    return rebuilder.emit(Full, node.result.sizes, fill, node.result.dtype, kind=node.result.type)


def merge_reshapes(node: Node, rebuilder: Rebuilder) -> Value | None:
    """Only the last of several reshapes matters. After functionalization, a view and a copy are the same."""
    if not isinstance(node.primitive, Reshape | StrictReshape):
        return None
    source = node.arg("x")
    if source.node and isinstance(source.node.primitive, Reshape):
        source = source.node.arg("x")
    if source.sizes == node.result.sizes:
        return source
    # Where only a regroup's caller knows that the counts are equal, the verifier must not ask for it.
    is_trusted = any(isinstance(x.primitive, Regroup) for x in (node, node.source.node) if x)
    merged = Regroup if is_trusted and product(source.sizes) != product(node.result.sizes) else Reshape
    return rebuilder.emit(merged, source, node.result.sizes, kind=node.result.type)


def merge_permutes(node: Node, rebuilder: Rebuilder) -> Value | None:
    if not isinstance(node.primitive, Permute):
        return None
    source, axes = node.args_named("x", "axes")
    if source.node and isinstance(source.node.primitive, Permute):
        source, axes = source.node.arg("x"), tuple(source.node.arg("axes")[axis] for axis in axes)
    return source if list(axes) == sorted(axes) else rebuilder.emit(Permute, source, axes, kind=node.result.type)


def drop_idle_view(node: Node, rebuilder: Rebuilder) -> Value | None:
    forwards = isinstance(node.primitive, Expand) or (isinstance(node.primitive, Slice) and node.arg("step") == 1)
    return node.arg("x") if forwards and node.result.type == node.arg("x").type else None


def drop_hidden_base(node: Node, rebuilder: Rebuilder) -> Value | None:
    """A `SliceScatter` over every element, as the `:` of `x[:, i] = v` makes, is just its patch."""
    covers = isinstance(node.primitive, SliceScatter) and node.args_named("start", "step") == (0, 1)
    return node.arg("patch") if covers and node.arg("patch").type == node.result.type else None


def read_back_patch(node: Node, rebuilder: Rebuilder) -> Value | None:
    """A slice of exactly the elements that a `SliceScatter` wrote is its patch."""
    written = node.arg("x").node if isinstance(node.primitive, Slice) else None
    if written is None or not isinstance(written.primitive, SliceScatter):
        return None
    place, patch = ("axis", "start", "step"), written.arg("patch")
    return patch if node.args_named(*place) == written.args_named(*place) and patch.type == node.result.type else None


def _fill_of(value: Value) -> Any:
    fill = value.node.arg("value") if value.node and isinstance(value.node.primitive, Full) else None
    return None if is_symbolic(fill) else fill
