"""Turns a graph into kernels: fusion, layouts and the memory plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from anyshape.graph import Graph, Node, Value
from anyshape.kernel import Buffer
from anyshape.ops import PRIMITIVES
from anyshape.ops.pointwise import Convert
from anyshape.schedule.choices import Choices, GpuChoices
from anyshape.schedule.fusion import fuse
from anyshape.schedule.lowering import Launch, Lowering
from anyshape.schedule.memory import MemoryPlan, plan_memory
from anyshape.schedule.rows import form_kernels
from anyshape.schedule.stages import Temporaries
from anyshape.shapes import Symbol, product, symbols_of
from anyshape.system.forking import cached_property
from anyshape.tensor import Sizes

__all__ = ["Launch", "Schedule", "schedule"]


@dataclass(frozen=True)
class Schedule:
    """Inputs, weights and outputs are dense and row-major. Every other buffer has a slot, or is local."""

    symbols: tuple[Symbol, ...]
    inner_symbols: tuple[Symbol, ...]  # Bound in mid-program.
    inputs: list[Buffer]
    weights: list[Buffer]
    outputs: dict[Buffer, Sizes]
    launches: list[Launch]
    memory: MemoryPlan
    stored: dict[Value, Buffer]  # Every other value is computed inside the kernels that read it.

    @cached_property
    def dynamic_outputs(self) -> list[Buffer]:
        inner = frozenset(self.inner_symbols)
        return [buffer for buffer, sizes in self.outputs.items() if not symbols_of(*sizes).isdisjoint(inner)]

    @cached_property
    def output_positions(self) -> dict[Buffer, int]:
        return {buffer: position for position, buffer in enumerate(self.outputs)}


def schedule(graph: Graph) -> Schedule:
    graph = _with_fresh_outputs(graph)
    lowering = Lowering(graph, fuse(graph))
    steps = list(lowering.steps())
    placements = lowering.placements
    outputs = {placements[value].buffer: value.sizes for value in graph.outputs if value not in lowering.in_place}
    external = {placements[value].buffer for value in (*graph.inputs, *graph.weights, *graph.outputs)}
    bytes_of = {
        placement.buffer: product(placement.stored_sizes) * placement.buffer.dtype.itemsize
        for placement in placements.values()
        if placement.buffer not in external
    }
    temporaries = Temporaries(bytes_of, 1 + max((place.buffer.number for place in placements.values()), default=0))
    choices = (GpuChoices if graph.is_on_gpu else Choices)(graph.hints)
    launches = form_kernels(steps, {placements[value].buffer for value in graph.outputs}, choices, temporaries)
    return Schedule(
        graph.symbols,
        graph.inner_symbols,
        [placements[value].buffer for value in graph.inputs],
        [placements[value].buffer for value in graph.weights],
        outputs,
        launches,
        plan_memory([launch.kernel for launch in launches], temporaries.bytes_of, graph.symbols),
        {value: placement.buffer for value, placement in placements.items()},
    )


def _with_fresh_outputs(graph: Graph) -> Graph:
    """Each output gets memory of its own, even one that repeats an input, a weight or another output."""
    taken = {*graph.inputs, *graph.weights}
    nodes = list(graph.nodes)
    outputs: list[Value] = []
    for value in graph.outputs:
        if value in taken:
            nodes.append(Node(PRIMITIVES[Convert.operator], (value, value.dtype), value.type, at=None))
            value = nodes[-1].result
        taken.add(value)
        outputs.append(value)
    return replace(graph, nodes=nodes, outputs=outputs)
