"""The passes that a kernel of several nests makes over one row."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from anyshape.backends.cpu.emitter import Emitter
from anyshape.backends.cpu.rows.stores import emit_stores
from anyshape.kernel import Buffer, Scalar, build
from anyshape.kernel.loops import Nest, RowKernel, Store, loads_of, scalars_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.kernel.scalar import Apply, Reduce, indirect_values, walk
from anyshape.schedule.nests import COSTLY, reductions_of
from anyshape.shapes import Size, Symbol, extent_of, product, stride_of, substitute, symbols_of, total

Stream = tuple[Buffer, Size, Symbol]  # Elements at an offset, which are adjacent along a loop.


def operations_in(nest: Nest) -> Size:
    return product(map(extent_of, nest.loops)) * total(map(_cost, scalars_of(nest)))


def _cost(scalar: object) -> Size:
    if isinstance(scalar, Reduce):
        return product(map(extent_of, scalar.indices)) * total(map(_cost, walk(*scalar.operands)))
    return _cost_of_function(scalar)


def _cost_of_function(scalar: object) -> int:
    return COSTLY.get(scalar.function, 1) if isinstance(scalar, Apply) else 1


def emit_row(emitter: Emitter, kernel: RowKernel) -> None:
    """Emits a row's nests. A reduction of what a nest stores joins that nest's loop, which hides its latency."""
    fetched, pending = _streams_to_fetch(kernel), list(enumerate(kernel.nests))
    while pending:
        position, nest = pending.pop(0)
        streams = fetched.get(position, ())
        emitter.nonpositive = _below_maxima(kernel, nest)
        with emitter.scope():
            if pending and (reduction := _reduction_of_stored(nest, pending[0][1])):
                store = Rewriter({nest.loops[0]: reduction.indices[0]})(nest.store)
                emitter.nonpositive = _below_maxima(kernel, Nest(reduction.indices, store))
                step = partial(_step, emitter, store, reduction.indices[0], streams)
                emitter.known[reduction] = emitter.reduce(reduction, step, store)
                emitter.store(pending.pop(0)[1].store)
            else:
                _emit_nest(emitter, nest, streams)


def _emit_nest(emitter: Emitter, nest: Nest, streams: Sequence[Stream]) -> None:
    if not nest.loops:
        emitter.store(nest.store)
        return
    (*outer, last), start = nest.loops, emitter.function.integer(0)
    with ExitStack() as loops:
        for index in outer:
            loops.enter_context(emitter.loop(index, 0, emitter.size(extent_of(index)), [nest.store]))
        fetch = partial(_fetch, emitter, last, streams)
        emit_stores(emitter, nest.store, last, start, emitter.size(extent_of(last)), fetch)


def _step(emitter: Emitter, store: Store, index: Symbol, streams: Sequence[Stream]) -> None:
    if emitter.mask is None:
        _fetch(emitter, index, streams)
    emitter.store(store)


def _fetch(emitter: Emitter, index: Symbol, streams: Sequence[Stream]) -> None:
    for buffer, offset, loop in streams:
        emitter.prefetch(buffer, substitute(offset, {loop: index}))


def _below_maxima(kernel: RowKernel, nest: Nest) -> set[Scalar]:
    """Finds the differences between an element of the row and the row's maximum, as in a softmax."""
    found: set[Scalar] = set()
    indices = [*nest.loops, *(index for reduction in reductions_of(nest) for index in reduction.indices)]
    for store in (other.store for other in kernel.nests if not other.loops):
        if isinstance(peak := store.value, Reduce) and peak.function == "maximum" and len(peak.indices) == 1:
            for index in (index for index in indices if index.extent == peak.indices[0].extent):
                element = Rewriter({peak.indices[0]: index})(peak.operands[0])
                found.add(build.apply("sub", element, build.load(store.buffer, store.offset)))
    return found


def _reduction_of_stored(writer: Nest, reader: Nest) -> Reduce | None:
    if len(writer.loops) != 1 or reader.loops or any(isinstance(x, Reduce) for x in scalars_of(writer)):
        return None
    for reduction in reductions_of(reader):
        (index, *others), (loop,) = reduction.indices, writer.loops
        read = {load.offset for load in loads_of(reduction) if load.buffer == writer.store.buffer}
        is_flat = not others and not any(isinstance(x, Reduce) for x in walk(*reduction.operands))
        if is_flat and index.extent == loop.extent and stride_of(writer.store.offset, loop) == 1:
            return reduction if read == {substitute(writer.store.offset, {loop: index})} else None
    return None


def _streams_to_fetch(kernel: RowKernel) -> dict[int, list[Stream]]:
    """Memory would be idle in all passes but the first and last, so they share the fetching of the next row."""
    passes = {position: nest for position, nest in enumerate(kernel.nests) if len(nest.loops) == 1}
    if len(kernel.nests) < 2 or len({nest.loops[0].extent for nest in passes.values()}) != 1:
        return {}
    streams: dict[Buffer, Stream] = {}
    for nest in passes.values():
        for buffer, offset in (*((x.buffer, x.offset) for x in loads_of(nest)), (nest.store.buffer, nest.store.offset)):
            apart = stride_of(offset, kernel.row)
            is_stream = stride_of(offset, nest.loops[0]) == 1 and apart is not None and apart != 0
            # It is worked out in another nest, where a load or another loop's index would mean nothing.
            loops = {symbol for symbol in symbols_of(offset) if symbol.extent is not None}
            is_plain = not indirect_values(offset) and loops <= {kernel.row, *nest.loops}
            if is_stream and is_plain and not buffer.is_local:
                streams[buffer] = buffer, substitute(offset, {kernel.row: kernel.row + 1}), nest.loops[0]
    costliest = sorted(passes, key=lambda at: -sum(map(_cost_of_function, scalars_of(passes[at]))))
    return {at: list(streams.values())[rank :: len(passes)] for rank, at in enumerate(costliest)}
