"""Running totals and sorts, along lines."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes, Mask, width_for
from anyshape.backends.cuda.plans import Option, Planner
from anyshape.backends.cuda.routines import PASSES, Routine, Variant
from anyshape.backends.cuda.rows import task_lanes
from anyshape.backends.cuda.writer import COLUMNS, INDEX, ROWS, Term
from anyshape.kernel import Buffer
from anyshape.kernel.build import identity_of
from anyshape.kernel.loops import PrefixKernel, SortKernel
from anyshape.shapes import Size, Symbol, ceil_div, extent_of, loop_index, maximum, mod
from anyshape.tensor import DType

_RUN = 64  # Keys are first ranked within runs of so many, each against all the others.
_WIDTH = 256
# Each holds two copies of every line: a pass merges from one into the other.
_KEYS, _ORDER = Buffer(-1, DType.int64), Buffer(-2, DType.int64)


def _lines_of(kernel: PrefixKernel | SortKernel) -> Size:
    return extent_of(kernel.row) * extent_of(kernel.column)


@contextmanager
def _on_line(emitter: Emitter, kernel: PrefixKernel | SortKernel, line: Term) -> Iterator[None]:
    if kernel.column.extent == 1:
        row, column = line, emitter.typed(0)
    else:
        row, column = emitter.divided(line, emitter.size(maximum(extent_of(kernel.column), 1)))
    with emitter.bound({kernel.row: row, kernel.column: column}):
        yield


def prefix_variants(planner: Planner, kernel: PrefixKernel) -> Iterator[Variant]:
    length, lines = extent_of(kernel.position), _lines_of(kernel)
    short = width_for(length, 2, 128 if kernel.column.extent == 1 else 32)
    together = Option((width_for(lines, 1, 1024 // short), short), [(length - lines, 128)])
    for condition, tile in planner.choose([together, Option((1, 2048))]):
        yield Variant(condition, [_prefix(planner, kernel, *tile)])


def _prefix(planner: Planner, kernel: PrefixKernel, height: int, width: int) -> Routine:
    emitter, dtype, line = planner.emitter(), kernel.element.dtype, loop_index("line", _lines_of(kernel))
    writer, combiner, span = emitter.writer, emitter.combiner(kernel.function, dtype), ROWS if height > 1 else 0
    identity = emitter.value(identity_of(kernel.function, dtype))
    with emitter.tile(task_lanes(emitter, line, ROWS, height)), _on_line(emitter, kernel, emitter.size(line)):
        carried = writer.variable(writer.let(f"tl.broadcast_to({{}}, [{height}, 1])", identity, span=span))
        with emitter.across(kernel.position, COLUMNS, width):
            before = writer.read(carried)
            terms = emitter.or_else(emitter.masks, emitter.value(kernel.element), identity)
            terms = emitter.spread(terms, span | COLUMNS)
            running = writer.let(f"tl.associative_scan({{}}, 1, {combiner})", terms)
            whole = writer.let(f"tl.reduce({{}}, 1, {combiner}, keep_dims=True)", terms, span=span)
            emitter.accumulated = elements.apply(writer, kernel.function, dtype, before, running)
            writer.assign(carried, elements.apply(writer, kernel.function, dtype, before, whole))
            with emitter.scope(*([Mask(emitter.value(kernel.condition))] if kernel.condition else [])):
                emitter.store(kernel.store)
    return emitter.routine("prefix", ceil_div(extent_of(line), height))


def sort_variants(planner: Planner, kernel: SortKernel) -> Iterator[Variant]:
    runs = ceil_div(extent_of(kernel.position), _RUN)
    merges = [] if runs == 1 else [_merge(planner, kernel)._replace(runs_to_merge=runs)]
    yield Variant(True, [_rank_runs(planner, kernel), *merges, _store_ranks(planner, kernel)])


def _sorter(planner: Planner, kernel: SortKernel) -> tuple[Emitter, Size]:
    """Returns an emitter with scratch for two copies of the keys and their order, and the size of one copy."""
    emitter, count = planner.emitter(), _lines_of(kernel) * extent_of(kernel.position)
    emitter.reserve(_KEYS, count * 2)
    emitter.reserve(_ORDER, count * 2)
    return emitter, count


@contextmanager
def _piece_of_line(emitter: Emitter, kernel: SortKernel, index: Symbol, width: int) -> Iterator[Size]:
    """Yields where the task's line starts in a copy."""
    line = loop_index("line", _lines_of(kernel))
    number, piece = emitter.divided(emitter.task(), emitter.size(maximum(ceil_div(extent_of(index), width), 1)))
    lanes = Lanes(index, COLUMNS, width, emitter.writer.let(f"{{}} * {width}", piece))
    with emitter.tile(Lanes(line, 0, 1, number), lanes), _on_line(emitter, kernel, number):
        yield line * extent_of(kernel.position)


def _put_pair(emitter: Emitter, kernel: SortKernel, start: Size, place: Term, key: Term, position: Term) -> None:
    index = loop_index("place", extent_of(kernel.position))
    with emitter.bound({index: place}):
        emitter.put(_KEYS, start + index, key)
        emitter.put(_ORDER, start + index, position)


def _rank_runs(planner: Planner, kernel: SortKernel) -> Routine:
    (emitter, _), length = _sorter(planner, kernel), extent_of(kernel.position)
    writer, width = emitter.writer, width_for(length, 2, _RUN)
    with _piece_of_line(emitter, kernel, kernel.position, width) as start:
        # Idle lanes have the greatest key and the last positions, so they come before none.
        key = emitter.or_else(emitter.masks, emitter.value(kernel.key), emitter.constant(2**63 - 1, DType.int64))
        key, position = emitter.spread(key, COLUMNS), emitter.size(kernel.position)
        others = (writer.let("tl.trans({})", term, span=ROWS) for term in (key, position))
        precedes = writer.let("({0} < {2}) | (({0} == {2}) & ({1} < {3}))", *others, key, position)
        rank = writer.let(f"tl.sum({{}}.to({INDEX}), 0, keep_dims=True)", precedes, span=COLUMNS)
        place = writer.let(f"{{}} // {width} * {width} + {{}}", position, rank)
        _put_pair(emitter, kernel, start, place, key, writer.let("{}.to(tl.int64)", position))
    return emitter.routine("rank_runs", _lines_of(kernel) * ceil_div(length, width))


def _merge(planner: Planner, kernel: SortKernel) -> Routine:
    """Each key finds, by bisection, how many of the neighbouring run come before it."""
    (emitter, copy), length = _sorter(planner, kernel), extent_of(kernel.position)
    writer, probe, parity = emitter.writer, loop_index("probe", length), mod(PASSES, 2)
    run = writer.let(f"tl.full([], {_RUN}, {INDEX}) << {{}}", emitter.size(PASSES))
    with _piece_of_line(emitter, kernel, kernel.position, _WIDTH) as start:
        source, position = start + parity * copy, emitter.size(kernel.position)
        key, order = (emitter.load(buffer, source + kernel.position) for buffer in (_KEYS, _ORDER))
        own = writer.let("{0} // {1} * {1}", position, run)
        other = writer.let("{} ^ {}", own, run)
        count = writer.variable(emitter.spread(emitter.typed(0), COLUMNS))
        with writer.loop(0, emitter.size(PASSES + _RUN.bit_length()), 1) as halvings:
            found = writer.read(count)
            tried = writer.let("{} + ({} >> {})", found, run, halvings)
            last = writer.let("{} + {} - 1", other, tried)
            exists = writer.let("({} <= {}) & ({} < {})", tried, run, last, emitter.size(length))
            with emitter.bound({probe: last}), emitter.scope(Mask(exists)):
                met = emitter.load(_KEYS, source + probe)
            precedes = writer.let("{4} & (({0} < {1}) | (({0} == {1}) & ({2} < {3})))", met, key, other, own, exists)
            writer.assign(count, writer.let("tl.where({}, {}, {})", precedes, tried, found))
        place = writer.let("tl.minimum({0}, {1}) + ({2} - {0}) + {3}", own, other, position, writer.read(count))
        _put_pair(emitter, kernel, start + (1 - parity) * copy, place, key, order)
    return emitter.routine("merge_runs", _lines_of(kernel) * ceil_div(length, _WIDTH))


def _store_ranks(planner: Planner, kernel: SortKernel) -> Routine:
    (emitter, copy), count = _sorter(planner, kernel), extent_of(kernel.rank)
    width = width_for(count, 2, _WIDTH)
    with _piece_of_line(emitter, kernel, kernel.rank, width) as start:
        emitter.accumulated = emitter.load(_ORDER, start + mod(PASSES, 2) * copy + kernel.rank)
        emitter.store(kernel.store)
    return emitter.routine("store_ranks", _lines_of(kernel) * ceil_div(count, width))
