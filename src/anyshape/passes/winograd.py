"""Which convolutions use Winograd's F(2x2, 3x3), and their weights as it multiplies by them."""

from __future__ import annotations

from anyshape.graph import Value
from anyshape.ops import PRIMITIVES
from anyshape.ops.joining import Concatenate
from anyshape.ops.pointwise import Convert, add, sub
from anyshape.ops.views import Permute, Slice
from anyshape.ops.windows import Regroup
from anyshape.passes.rebuild import Rebuilder
from anyshape.shapes import floor_div
from anyshape.tensor import Sizes

_LEAST_CHANNELS = 16  # With fewer in a group, the transforms cost more than they save.
_MOST_BYTES = 16 << 20  # Of one layer's transformed panels, which are kept beside the plain ones.


def suits_winograd(inputs: int, outputs: int, kernel: Sizes, stride: Sizes, dilation: Sizes) -> bool:
    is_3x3 = (*kernel[-2:], *stride[-2:], *dilation[-2:]) == (3, 3, 1, 1, 1, 1)
    return is_3x3 and min(inputs, outputs) >= _LEAST_CHANNELS


def is_worth_keeping_transformed(panels: Value) -> bool:
    """Half-precision panels would have to be widened, and whoever chose them is short of memory."""
    groups, count, depth, width = panels.sizes
    size = floor_div(groups * count * depth * width * panels.dtype.itemsize, 9) * 16
    return panels.dtype is panels.dtype.arithmetic and isinstance(size, int) and size <= _MOST_BYTES


def transformed_panels(rebuilder: Rebuilder, panels: Value, inputs: int) -> Value:
    """Turns `[group, panel, tap and input, column]` into `[group, panel, product, layer and input, column]`.

    The middle two products along each axis are twice Winograd's, and the kernel halves their sums.
    """
    emit, (groups, count, depth, width) = rebuilder.emit, panels.sizes
    layers = floor_div(depth, 9 * inputs)
    taps = emit(Regroup, panels, (groups * count, layers, 3, 3, inputs * width))
    for axis in 2, 3:
        a, b, c = (emit(Slice, taps, axis, tap, 1, 1) for tap in range(3))
        middle = (
            emit(PRIMITIVES[add], emit(PRIMITIVES[sign], a, b, kind=a.type), c, kind=a.type) for sign in (add, sub)
        )
        taps = emit(Concatenate, (a, *middle, c), axis)
    by_product = emit(Regroup, emit(Permute, taps, (0, 2, 3, 1, 4)), (groups, count, 16, layers * inputs, width))
    return emit(Convert, by_product, panels.dtype)  # A view would not be prepacked.
