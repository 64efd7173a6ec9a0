"""Products of tiles, on the tensor cores."""

from __future__ import annotations

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.writer import COLUMNS, ROWS, Term, Writer
from anyshape.tensor import DType

LEAST_SIDE = 16  # The shortest side that an operand's tile may have.
# Pairs of the thirds of two factors, smallest product first. The three that are left out lie below float32's last bit.
_CORRECTIONS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1)


def zeros(emitter: Emitter, rows: int, columns: int, dtype: DType) -> Term:
    return emitter.writer.let(f"tl.full([{rows}, {columns}], 0, tl.{dtype.arithmetic})", span=ROWS | COLUMNS)


def multiply_add(writer: Writer, left: Term, right: Term, total: Term, dtype: DType) -> Term:
    """float32 keeps all its bits, as PyTorch's matmul does."""
    if dtype is not DType.float32:
        return writer.let_here(f"tl.dot({{}}, {{}}, {{}}, out_dtype=tl.{dtype.arithmetic})", left, right, total)
    lefts, rights, small = _thirds(writer, left), _thirds(writer, right), Term("None")
    for one, other in _CORRECTIONS:
        small = writer.let_here("tl.dot({}, {}, {})", lefts[one], rights[other], small)
    small = writer.let("tl.where(tl.abs({0}) < float('inf'), {0}, 0.0)", small)  # An infinity has no lower thirds.
    # The tensor cores round a sum towards zero, which would drift along a long axis.
    return writer.let("{} + {}", total, writer.let_here("tl.dot({}, {}, {})", lefts[0], rights[0], small))


def _thirds(writer: Writer, x: Term) -> list[Term]:
    """Cuts a float32's bits into three bfloat16 that sum to it. Conversions are slow, and could round to infinity."""
    rest, thirds = writer.let("{} + 0.0", x), []  # After this, even the upper half of a NaN is a NaN.
    for rounding in "", " + 0x8000", "":
        bits = writer.let(f"{{}}.to(tl.uint32, bitcast=True){rounding}", rest)
        thirds.append(writer.let("({} >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)", bits))
        rest = writer.let("{} - ({} >> 16 << 16).to(tl.float32, bitcast=True)", rest, bits)
    return thirds
