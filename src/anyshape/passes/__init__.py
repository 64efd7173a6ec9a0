"""The pipeline of graph-to-graph passes, from a traced graph to the graphs that are scheduled."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from anyshape.graph import Graph, Value
from anyshape.passes.attention import recognise_attention
from anyshape.passes.causal import recognise_causal_masks
from anyshape.passes.decompose import decompose
from anyshape.passes.driver import Driver, logger
from anyshape.passes.half_precision import multiply_in_half_precision
from anyshape.passes.integer_packing import pack_integers
from anyshape.passes.kv_cache import Append, append_in_place
from anyshape.passes.loops import hoist_invariants
from anyshape.passes.matmuls import merge_sibling_matmuls, recognise_matrix_by_vector
from anyshape.passes.packing import Processor, pack_convolutions, pack_weights
from anyshape.passes.padding import skip_padding
from anyshape.passes.prepacking import independent_parts, into_given_memory, split_off_prepacking
from anyshape.passes.redundancy import remove_dead_code, share_common_subexpressions
from anyshape.passes.simplify import simplify

PIPELINE = (
    recognise_attention,  # Padding is then skipped inside it too.
    skip_padding,  # It runs while softmax and the norms are still single nodes.
    decompose,
    hoist_invariants,  # It runs before sharing, which would let code after a loop read a value of its body.
    simplify,  # It writes equal values in one way, for the next pass to find.
    share_common_subexpressions,  # Sibling matmuls are found by the identity of their input.
    recognise_causal_masks,  # It runs after sharing, so that the mask of all layers is looked at once.
    recognise_matrix_by_vector,
    remove_dead_code,  # A dead matmul must not be merged into a live one.
    merge_sibling_matmuls,
)
GPU_PIPELINE = (
    *PIPELINE[:-1], pack_convolutions, multiply_in_half_precision, remove_dead_code, merge_sibling_matmuls,
    remove_dead_code,
)  # fmt: skip


def optimise(graph: Graph, driver: Driver | None = None) -> Graph:
    """Runs the passes that do not depend on the processor. Reports show their result."""
    logger.debug("\n%s", graph)
    return (driver or Driver()).run(graph, *(GPU_PIPELINE if graph.is_on_gpu else PIPELINE), last_level=logging.INFO)


def run_pipeline(
    traced: Graph, processor: Processor, appendable: Collection[int] = ()
) -> tuple[Graph, Graph, Graph, list[Append]]:
    """Runs every pass. Returns the optimised graph, the prepacking and main graphs, and the KV-cache appends."""
    driver = Driver()
    optimised = graph = optimise(traced, driver)
    if not graph.is_on_gpu:
        graph = driver.accept(pack_integers(graph, processor.integer_layout), pack_integers)
        graph = driver.accept(pack_weights(graph, processor), pack_weights)
    prepacking, main = (driver.accept(part, split_off_prepacking) for part in split_off_prepacking(graph))
    main, appends = append_in_place(main, appendable)
    return optimised, prepacking, driver.accept(main, append_in_place), appends


def prepacking_parts(prepacking: Graph) -> list[Graph]:
    driver = Driver()
    return [driver.accept(part, independent_parts) for part in independent_parts(prepacking)]


def prepacking_for(prepacking: Graph, outputs: Sequence[Value]) -> Graph:
    """Returns the graph that runs the checks of a prepacking graph and computes only these of its outputs."""
    return Driver().run(replace(prepacking, outputs=list(outputs)), remove_dead_code, into_given_memory)
