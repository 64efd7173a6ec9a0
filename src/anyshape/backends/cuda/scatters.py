"""Scatters, whose stores may collide. The last one stays, as on a CPU; those that combine do so in any order."""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Mask
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.routines import Routine, Variant
from anyshape.backends.cuda.rows import flattened, task_lanes
from anyshape.backends.cuda.writer import COLUMNS, Term
from anyshape.kernel import Buffer
from anyshape.kernel.loops import RowKernel, Store
from anyshape.shapes import Size, Symbol, ceil_div, extent_of
from anyshape.tensor import DType

_WIDTH = 128  # One element for each thread.
_ATOMICS = {"add": "atomic_add", "maximum": "atomic_max", "minimum": "atomic_min"}
_CLAIMS = Buffer(-1, DType.int64)


def scatter_variants(planner: Planner, kernel: RowKernel) -> Iterator[Variant]:
    (nest,) = kernel.nests
    flat, store = flattened(nest.loops, nest.store)
    assert kernel.scattered_over is not None
    if store.function is None:
        routines = [
            _claiming(planner, flat, store, kernel.scattered_over, step) for step in ("clear", "claim", "store")
        ]
    else:
        routines = [(_in_order if store.buffer.dtype.itemsize == 1 else _atomically)(planner, flat, store)]
    yield Variant(True, routines)


def _claiming(planner: Planner, flat: Symbol, store: Store, places: Size, step: str) -> Routine:
    """Each place is claimed for the last element that goes there, and only that one is stored."""
    emitter = planner.emitter()
    emitter.reserve(_CLAIMS, places)
    with emitter.tile(task_lanes(emitter, flat, COLUMNS, _WIDTH)):
        own = emitter.writer.let("{}.to(tl.int64)", emitter.size(flat))
        if step == "clear":
            emitter.put(_CLAIMS, store.offset, emitter.constant(0, DType.int64))
        elif step == "claim":
            _atomic(emitter, "maximum", _CLAIMS, store.offset, own)
        else:
            with emitter.scope(Mask(emitter.writer.let("{} == {}", emitter.load(_CLAIMS, store.offset), own))):
                emitter.store(store)
    return emitter.routine(f"scatter_{step}", ceil_div(extent_of(flat), _WIDTH))


def _atomic(emitter: Emitter, function: str, buffer: Buffer, offset: Size, value: Term) -> None:
    address, mask = emitter.place(buffer, offset, COLUMNS)
    emitter.writer.do(f"tl.{_ATOMICS[function]}({address}, {value}, mask={mask}, sem='relaxed')")


def _atomically(planner: Planner, flat: Symbol, store: Store) -> Routine:
    emitter, dtype, function = planner.emitter(), store.buffer.dtype, str(store.function)
    has_instruction = (function in _ATOMICS and dtype in (DType.int32, DType.int64)) or (
        function == "add" and dtype in (DType.float16, DType.float32, DType.float64)
    )
    with emitter.tile(task_lanes(emitter, flat, COLUMNS, _WIDTH)):
        if has_instruction:
            _atomic(emitter, function, store.buffer, store.offset, emitter.value(store.value))
        else:
            _swap_until_done(emitter, store, function)
    return emitter.routine("scatter_combine", ceil_div(extent_of(flat), _WIDTH))


def _swap_until_done(emitter: Emitter, store: Store, function: str) -> None:
    """Emits a compare-and-swap loop. A swap takes no mask, so idle lanes swap a word of the scratch memory."""
    writer, dtype, wide = emitter.writer, store.buffer.dtype, store.buffer.dtype.arithmetic
    spare, bits = Buffer(-1, dtype), f"tl.int{8 * dtype.itemsize}"
    emitter.reserve(spare, 1)
    address, mask = emitter.place(store.buffer, store.offset, COLUMNS)
    active = emitter.spread(mask or emitter.constant(1, DType.bool), COLUMNS)
    address = writer.let("tl.where({}, {}, {})", active, address, emitter.place(spare, 0, COLUMNS)[0])
    address = writer.let(f"{{}}.to(tl.pointer_type({bits}))", address)
    value = elements.cast(writer, emitter.value(store.value), dtype, wide)
    pending = writer.variable(active)
    guess = writer.variable(writer.let_here("tl.load({}, mask={}, other=0)", address, active))
    with writer.block(f"while tl.max({pending}.to(tl.int32)) > 0"):
        waits, old = writer.read(pending), writer.read(guess)
        there = writer.let(f"{{}}.to({elements.register_type(dtype)}, bitcast=True)", old)
        combined = elements.apply(writer, function, wide, elements.cast(writer, there, dtype, wide), value)
        new = writer.let(f"{{}}.to({bits}, bitcast=True)", elements.cast(writer, combined, wide, dtype))
        found = writer.let("tl.atomic_cas({0}, {1}, tl.where({2}, {3}, {1}), sem='relaxed')", address, old, waits, new)
        writer.assign(pending, writer.let("{} & ({} != {})", waits, found, old))
        writer.assign(guess, found)


def _in_order(planner: Planner, flat: Symbol, store: Store) -> Routine:
    """Combines the elements one at a time, since no atomic instruction swaps a single byte."""
    emitter, buffer = planner.emitter(), store.buffer
    with emitter.across(flat, 0, 1):
        operands = emitter.load(buffer, store.offset), emitter.value(store.value)
        emitter.put(buffer, store.offset, elements.apply(emitter.writer, str(store.function), buffer.dtype, *operands))
    return emitter.routine("scatter_in_order", 1, warps=1)
