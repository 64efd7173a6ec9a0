"""Outputs that are written into an input's memory. Only their patch is stored, and nothing reads what it replaces."""

from __future__ import annotations

from anyshape.graph import Graph, Value
from anyshape.kernel import loop_nest
from anyshape.kernel.loops import Nest
from anyshape.ops.rules import replaced
from anyshape.schedule.fusion import Fusion
from anyshape.schedule.lowering import Lowering


class InPlaceLowering(Lowering):
    def __init__(self, graph: Graph, fusion: Fusion) -> None:
        super().__init__(graph, fusion)
        self.in_place = set(graph.outputs[len(graph.outputs) - graph.outputs_in_place :])

    def _nest(self, value: Value) -> Nest:
        if value not in self.in_place or value.node is None:
            return super()._nest(value)
        base, patch, axis, start, step = value.node.args
        self.placements[value] = target = self.placements[base]
        loops, index = loop_nest("i", patch.sizes)
        store = target.store(replaced(index, axis, start + index[axis] * step), self._element(patch, index))
        return Nest(loops, store, overwrites=True)
