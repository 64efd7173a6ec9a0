"""Computes the integers of `precision=`, which a file holds in place of the weights that they are made from."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from anyshape.backends.llvm.target import current_target
from anyshape.call.library import reader_of
from anyshape.capture.outcomes import Captured
from anyshape.errors import UnsupportedError
from anyshape.graph import Graph, Value
from anyshape.ops.quantization import Precision
from anyshape.passes import optimise, prepacking_for
from anyshape.passes.packing import pack_weights
from anyshape.passes.precision import narrow
from anyshape.passes.rebuild import Rebuilder, foldable_nodes
from anyshape.passes.redundancy import remove_dead_code
from anyshape.runtime.executable import Executable
from anyshape.runtime.weights import Prepacked, Weight
from anyshape.tensor import Array


class Narrower:
    """Traces that make the same integers from the same weights get the same arrays, so a file holds them once."""

    def __init__(self) -> None:
        self._earlier: list[Prepacked] = []

    def narrowed(self, captured: Captured, precision: Precision) -> Captured:
        signature = captured.signature
        if signature.graph.is_on_gpu:
            raise UnsupportedError(f"precision={precision!r} does not apply on a GPU", fix="compile it on the CPU")
        graph, names = narrow(signature.graph, precision)
        if not names:
            return captured
        arrays = self._computed(graph, list(names), captured)
        rebuilder, added = Rebuilder(graph), [Value(value.type, name=name) for value, name in names.items()]
        new_values = dict(zip(names, added, strict=True))
        for old, _ in zip(graph.nodes, rebuilder, strict=True):
            if old.results and old.results[0] in new_values:
                rebuilder.replace(new_values[old.result])
        graph = remove_dead_code(rebuilder.graph)
        read, written = graph.read_counts(), {x.target.which for x in signature.mutations if x.target.kind == "weight"}
        kept = [at for at, value in enumerate(graph.weights) if value in read or at in written]
        mutations = [
            x._replace(target=x.target._replace(which=kept.index(x.target.which))) if x.target.kind == "weight" else x
            for x in signature.mutations
        ]
        graph = replace(graph, weights=[*(graph.weights[at] for at in kept), *added])
        weights = [*(captured.weights[at] for at in kept), *(Weight(reader_of(x), x) for x in arrays)]
        return replace(captured, signature=replace(signature, graph=graph, mutations=mutations), weights=weights)

    def _computed(self, graph: Graph, values: list[Value], captured: Captured) -> list[Array]:
        nodes = [node for node in foldable_nodes(graph) if node.results]
        work = remove_dead_code(Graph(weights=graph.weights, unfoldable=graph.unfoldable, nodes=nodes, outputs=values))

        def prepacker(missing: tuple[Value, ...]) -> Executable | None:
            if not missing:
                return None
            # Weights may be made by convolutions and softmaxes of others, which only the whole pipeline can lower.
            part = remove_dead_code(replace(work, outputs=list(missing), unfoldable=set(work.weights)))
            part = pack_weights(optimise(part), current_target())
            return Executable(prepacking_for(part, part.outputs), current_target())

        self._earlier.append(prepacked := Prepacked(work, prepacker, captured.weights, self._earlier))
        return [np.asarray(prepacked.results[x]).view(x.dtype.numpy).reshape(x.sizes) for x in values]
