"""Checks on data. The first to fail leaves its number and its failing value in a report in host memory."""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.indices import Lanes
from anyshape.backends.cuda.plans import Planner
from anyshape.backends.cuda.routines import LAUNCH, Routine, Target, Variant
from anyshape.backends.cuda.rows import flattened
from anyshape.backends.cuda.writer import COLUMNS, Term
from anyshape.kernel import Buffer, Scalar, build
from anyshape.kernel.loops import CheckKernel
from anyshape.kernel.scalar import Reduce
from anyshape.shapes import Symbol, ceil_div, extent_of, loop_index, minimum, symbol
from anyshape.tensor import DType

REPORT_NUMBER, REPORT_FAILING_VALUE = range(2)  # The first word is zero, or the launch's number plus REPORT_BASE.
REPORT_BASE = 2
WEIGHTS_LAUNCH = -1  # The number under which weights are compared.
PAIR_COUNT = symbol("<fingerprint pairs>")

_WIDTH = 1024
_MOST_TASKS = 512


def check_variants(planner: Planner, kernel: CheckKernel) -> Iterator[Variant]:
    if kernel.failed is build.constant(False, DType.bool):
        yield Variant(True, [])
        return
    emitter, (flat, offends) = planner.emitter(), _over_one_index(kernel.failed)
    writer, tasks = emitter.writer, minimum(ceil_div(extent_of(flat), _WIDTH), _MOST_TASKS)
    emitter.reduction_widths[COLUMNS] = _WIDTH
    first, failed = writer.let(f"{{}} * {_WIDTH}", emitter.task()), writer.variable(emitter.constant(0, DType.bool))
    with (
        writer.loop(first, emitter.size(extent_of(flat)), _MOST_TASKS * _WIDTH) as start,
        emitter.tile(Lanes(flat, COLUMNS, _WIDTH, start)),
    ):
        writer.assign(failed, writer.let("{} | {}", writer.read(failed), _in_any_lane(emitter, emitter.value(offends))))
    with writer.block(f"if {failed}"):
        index, offender = _over_one_index(kernel.failing_value)
        _report(emitter, emitter.value(build.reduce("maximum", (index,), offender)))
    yield Variant(True, [emitter.routine("check", tasks)])


def weights_check(target: Target) -> Routine:
    """Returns the routine that compares the weight fingerprint. Its buffer holds (address, expected word) pairs."""
    pairs, pair = Buffer(0, DType.int64), loop_index("pair", PAIR_COUNT)
    emitter = Emitter(target, [pairs])
    writer = emitter.writer
    with emitter.tile(Lanes(pair, COLUMNS, 128, writer.let("{} * 128", emitter.task()))):
        address, expected = emitter.load(pairs, pair * 2), emitter.load(pairs, pair * 2 + 1)
        found = writer.let_here(
            "tl.load({}.to(tl.pointer_type(tl.int64)), mask={}, other=0)", address, emitter.masks[0].term
        )
        differs = _in_any_lane(emitter, writer.let("{} != {}", found, expected))
    with writer.block(f"if {differs}"):
        _report(emitter, emitter.constant(0, DType.int64))
    return emitter.routine("compare_weights", ceil_div(PAIR_COUNT, 128))


def _over_one_index(greatest: Scalar) -> tuple[Symbol, Scalar]:
    """Returns one flat index, and the elements along it of which `greatest` is the maximum."""
    if not isinstance(greatest, Reduce) or greatest.function != "maximum":
        return loop_index("element", 1), greatest
    return flattened(greatest.indices, greatest.operands[0])


def _in_any_lane(emitter: Emitter, condition: Term) -> Term:
    in_use = emitter.spread(emitter.or_else(emitter.masks, condition, emitter.constant(0, DType.bool)), COLUMNS)
    return emitter.writer.let(f"tl.reduce({{}}, None, {emitter.combiner('maximum', DType.bool)})", in_use, span=0)


def _report(emitter: Emitter, failing_value: Term) -> None:
    is_first = emitter.writer.let_here(f"tl.load(report + {REPORT_NUMBER}, volatile=True) == 0")
    emitter.writer.do(f"tl.store(report + {REPORT_FAILING_VALUE}, {failing_value}, mask={is_first})")
    emitter.writer.do(f"tl.store(report + {REPORT_NUMBER}, {emitter.number(LAUNCH + REPORT_BASE)}, mask={is_first})")
