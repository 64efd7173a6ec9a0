"""How many registers a step of a vector loop takes at once."""

from __future__ import annotations

from anyshape.backends.llvm.target import Target
from anyshape.kernel import Scalar
from anyshape.kernel.loops import Store, scalars_of
from anyshape.kernel.scalar import Apply, Branch, IndexValue, Load, Reduce
from anyshape.schedule.nests import COSTLY
from anyshape.shapes import Symbol, extent_of, mod, stride_of

MOST_LANES = 64
_CHAINS = COSTLY.keys() - {"div", "sqrt"}  # Each of these is a long chain of instructions.
_SHORT_STEP, _LONG_STEP = 12, 40  # Operations. LLVM takes as much longer as a step is wider.


def width_for(index: Symbol, target: Target, *uses: Scalar | Store) -> int:
    """Several registers hide the latency of a running total or of a long chain, and fill one with narrow elements."""
    moving = [scalar for scalar in scalars_of(uses) if index in scalar.symbols]
    functions = {scalar.function for scalar in moving if isinstance(scalar, Apply)}
    stores = [use for use in uses if isinstance(use, Store)]
    strides = {stride_of(x.offset, index) for x in (*moving, *stores) if isinstance(x, Load | Store)}
    widest = max([x.dtype.itemsize for x in moving] + [store.buffer.dtype.itemsize for store in stores], default=4)
    if functions & {"sin", "cos"}:
        registers = 2
    elif len(moving) > _LONG_STEP or strides - {0, 1} or any(isinstance(x, Branch | IndexValue) for x in moving):
        registers = 1
    elif functions & _CHAINS or len(stores) < len(uses) or any(isinstance(scalar, Reduce) for scalar in moving):
        is_short = len(moving) <= _SHORT_STEP and len(functions & _CHAINS) < 2 and "pow" not in functions
        registers = (4 if is_short else 2) // (2 if widest > 4 else 1)
    else:
        registers = max(4 // widest, 1)
    width, extent = min(registers * target.lanes, MOST_LANES), extent_of(index)
    # Where the extent is known to be whole registers, a width that divides it spares a second loop.
    while width > target.lanes and (
        width > extent if isinstance(extent, int) else mod(extent, target.lanes) == 0 and mod(extent, width) != 0
    ):
        width //= 2
    return width
