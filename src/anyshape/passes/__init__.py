"""Graph to graph. A pass only transforms; the driver verifies and logs what each one gives."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from anyshape.graph import Graph, verify
from anyshape.passes.causal import recognise_causal_masks
from anyshape.passes.decompose import decompose
from anyshape.passes.half_precision import multiply_halves
from anyshape.passes.layers import merge_sibling_layers
from anyshape.passes.loops import hoist_invariants
from anyshape.passes.matmuls import merge_sibling_matmuls
from anyshape.passes.packing import pack_convolutions, pack_weights
from anyshape.passes.padding import skip_padding
from anyshape.passes.prepacking import split_off_prepacking
from anyshape.passes.redundancy import remove_dead_code, share_common_subexpressions
from anyshape.passes.simplify import simplify

__all__ = ["PIPELINE", "optimise", "pack_weights", "split_off_prepacking"]

logger = logging.getLogger(__name__)

PIPELINE: tuple[Callable[[Graph], Graph], ...] = (
    skip_padding,  # While softmax and the norms are whole.
    decompose,
    hoist_invariants,  # Before sharing, which would let code after a loop read a value of its body.
    simplify,  # Gives equal values equal spellings, for the next pass to find.
    share_common_subexpressions,  # Siblings are found by the identity of their input.
    recognise_causal_masks,  # After sharing, so that the mask of all layers is looked at once.
    remove_dead_code,  # A dead matmul must not be merged into a live one.
    merge_sibling_matmuls,
)
GPU_PIPELINE = (
    *PIPELINE[:-1], pack_convolutions, multiply_halves, remove_dead_code, merge_sibling_layers, remove_dead_code
)  # fmt: skip


def optimise(graph: Graph) -> Graph:
    logger.debug("\n%s", graph)
    pipeline = GPU_PIPELINE if graph.is_on_gpu else PIPELINE
    for number, transform in enumerate(pipeline, 1):
        graph = replace(transform(graph), made_by=transform.__name__)
        verify(graph)
        logger.log(logging.INFO if number == len(pipeline) else logging.DEBUG, "\n%s", graph)
    return graph
