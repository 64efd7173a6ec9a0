"""Local rewrites: constant folding, and views that undo or extend each other. Each makes the graph smaller."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshape.graph import Graph, Node, Value, map_values
from anyshape.ops import Pattern
from anyshape.ops.creation import Full
from anyshape.ops.joining import SliceScatter
from anyshape.ops.views import Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.passes.rebuild import Rebuilder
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
        fill = fills[node.args[0]]
    elif node.primitive.pattern is Pattern.POINTWISE and not is_symbolic(node.args):
        # One element stands for all, at a rank that keeps its standing in dtype promotion.
        samples = map_values(node.args, lambda x: convert_array(fills[x], x.dtype).reshape([1] * len(x.sizes)))
        with np.errstate(all="ignore"):
            fill = convert_array(node.primitive.reference(node.result.type, *samples), node.result.dtype).item()
    else:
        return None
    return rebuilder.emit(Full, node.result.sizes, fill, node.result.dtype, kind=node.result.type)


def merge_reshapes(node: Node, rebuilder: Rebuilder) -> Value | None:
    """Only the last of several reshapes matters. Whether one shared memory no longer does."""
    if not isinstance(node.primitive, Reshape | StrictReshape):
        return None
    source = node.args[0]
    if source.node and isinstance(source.node.primitive, Reshape):
        source = source.node.args[0]
    if source.sizes == node.result.sizes:
        return source
    return rebuilder.emit(Reshape, source, node.result.sizes, kind=node.result.type)


def merge_permutes(node: Node, rebuilder: Rebuilder) -> Value | None:
    if not isinstance(node.primitive, Permute):
        return None
    source, axes = node.args
    if source.node and isinstance(source.node.primitive, Permute):
        source, axes = source.node.args[0], tuple(source.node.args[1][axis] for axis in axes)
    return source if list(axes) == sorted(axes) else rebuilder.emit(Permute, source, axes, kind=node.result.type)


def drop_idle_view(node: Node, rebuilder: Rebuilder) -> Value | None:
    forwards = isinstance(node.primitive, Expand) or (isinstance(node.primitive, Slice) and node.args[-1] == 1)
    return node.args[0] if forwards and node.result.type == node.args[0].type else None


def drop_hidden_base(node: Node, rebuilder: Rebuilder) -> Value | None:
    """A patch over every element, as the `:` of `x[:, i] = v` makes."""
    covers = (
        isinstance(node.primitive, SliceScatter) and node.args[3:] == (0, 1) and node.args[1].type == node.result.type
    )
    return node.args[1] if covers else None


def read_back_patch(node: Node, rebuilder: Rebuilder) -> Value | None:
    """The elements that were just written are what was written."""
    written = node.args[0].node if isinstance(node.primitive, Slice) else None
    if written is None or not isinstance(written.primitive, SliceScatter):
        return None
    _, patch, axis, start, step = written.args
    return patch if node.args[1:] == (axis, start, patch.sizes[axis], step) and patch.type == node.result.type else None


def _fill_of(value: Value) -> Any:
    if value.node and isinstance(value.node.primitive, Full) and not is_symbolic(value.node.args[1]):
        return value.node.args[1]
    return None
