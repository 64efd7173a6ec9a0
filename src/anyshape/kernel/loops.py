"""Kernels: loops around scalar expressions, with nothing in them about any device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, fields, is_dataclass
from typing import TypeAlias

from anyshape.kernel.scalar import Buffer, Load, Reduce, Scalar, indirect_values, size_of, walk
from anyshape.shapes import Expr, Size, Symbol
from anyshape.shapes.expr import atoms_of
from anyshape.support.records import record


@record
class Store:
    """Writes one element."""

    buffer: Buffer
    offset: Size
    value: Scalar
    function: str | None = None  # What combines the value with the element that is there.

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}] {self.function or ''}= {self.value}"


@record
class Nest:
    """Loops around one store."""

    loops: tuple[Symbol, ...]
    store: Store
    overwrites: bool = False  # Whether earlier nests read what the buffer held before.


@record
class RowKernel:
    """Rows are independent. Each runs the nests in order, passing values on through local buffers."""

    row: Symbol
    nests: tuple[Nest, ...]
    local_sizes: tuple[tuple[Buffer, Size], ...] = ()
    runs: Size = 1  # It is 0 at sizes for which other kernels do the same work.
    # There is one nest, and threads may take parts of its first loop too. If it has a second, neither runs in lanes.
    shares_rows: bool = False
    rows_in_lanes: bool = False  # Neighbouring rows run side by side, and the loops within a row run in order.
    scattered_over: Size | None = None  # If its stores may meet: the elements of their buffer. There is one row.


@record
class JoinKernel:
    """Each row of `target` is that row of every piece in turn. `width` is the sum of `lengths`. Not for a GPU."""

    rows: Size
    width: Size
    lengths: tuple[Size, ...]
    pieces: tuple[Buffer, ...]
    target: Buffer


@record
class CheckKernel:
    """Ends the program with an error when `failed` is true. `failing_value` is an int64 for the message."""

    failed: Scalar
    failing_value: Scalar


@record
class PythonKernel:
    """Hands the addresses of whole buffers to an opaque operator: first its operands, and later its results."""

    buffers: tuple[Buffer, ...]
    stores_results: bool


@record
class BindKernel:
    """Gives symbols their values: the 64-bit elements of `source`, or else those that an opaque operator left."""

    symbols: tuple[Symbol, ...]
    source: Buffer | None


@record
class LoopStartKernel:
    """The kernels up to the matching end run `length` times, and fill the `collected` buffers a step at a time."""

    step: Symbol
    length: Size
    collected: tuple[Buffer, ...]


@record
class LoopEndKernel:
    """Ends the body of the innermost loop."""


@record
class PrefixKernel:
    """For each row and column, combines `element` over the positions in order, and stores after each one.

    A kernel with a `condition` has one line, counts elements that are 0 or 1, and stores only where both are true.
    """

    row: Symbol
    column: Symbol
    position: Symbol
    function: str
    element: Scalar
    store: Store
    condition: Scalar | None = None


@record
class SortKernel:
    """For each row and column, sorts the positions by an int64 `key`, and stores the one at each `rank`. Stable."""

    row: Symbol
    column: Symbol
    position: Symbol
    rank: Symbol
    key: Scalar
    store: Store
    first_rank: Size = 0  # Nothing reads the ranks before it, so they need not be stored.


@record
class FourierKernel:
    """Transforms each row, on a CPU only. `parts` are its real and imaginary elements, or the real ones alone.

    The result is dense, with the two parts of each complex number adjacent.
    """

    row: Symbol
    position: Symbol
    length: Size  # Of the signal.
    form: str  # fft, ifft, rfft or irfft.
    parts: tuple[Scalar, ...]
    result: Buffer
    rows_in_line: Size  # The size of the last of the axes that make up the rows.
    is_across: bool = False  # If so, the result is `[line, position, row in line]`, and lines may have several axes.


@record
class Matrix:
    """Rows `stride` apart, of elements `step` apart.

    `offset` may depend on the row. With `taps`, as in a convolution, a row is made of one run of elements for each of
    their values, and `offset` depends on them too. A run is all zeros unless each of its `(position, limit)` has
    `0 <= position < limit`. Limits need a step of one. The rows of a convolution come in lines of `rows_in_line`.
    """

    buffer: Buffer
    offset: Size
    stride: Size
    step: Size = 1
    taps: tuple[Symbol, ...] = ()
    limits: tuple[tuple[Size, Size], ...] = ()
    rows_in_line: Size | None = None


@record
class MatmulKernel:
    """Stores a function of `sum(left[row, inner] * right[inner, column])`.

    `right` is an expression in `batch`, `inner` and `column`, or a buffer that is already packed into panels, which
    may be in half precision.
    """

    batch: Symbol
    row: Symbol
    column: Symbol
    inner: Symbol
    left: Matrix
    right: Scalar | Buffer
    store: Store
    rows_in_image: Size | None = None  # If it is a convolution.
    is_bfloat16: bool = False  # Whether bfloat16 holds every element of both sides.


@record
class IntegerMatmulKernel:
    """A matmul by panels of integers, which rounds each row of `left` to integers too. On a CPU only.

    `left` has a step of one. With an `equalizer`, each row is first multiplied by that and rotated.
    """

    batch: Symbol
    row: Symbol
    column: Symbol
    inner: Symbol
    left: Matrix
    panels: Buffer
    has_codes: bool  # Whether a byte of the panels holds two weights.
    equalizer: Buffer | None
    store: Store


@record
class RotationKernel:
    """Stores the rotation of each row of `element`. On a CPU only."""

    row: Symbol
    position: Symbol
    element: Scalar
    store: Store


@record
class InterleaveKernel:
    """Fills the panels with each `width` rows of `element` in turn, four bytes of a row at a time. On a CPU only."""

    row: Symbol
    position: Symbol
    element: Scalar
    width: int
    panels: Buffer


@record
class WinogradKernel:
    """A convolution whose last two axes have three taps and a stride of one, and a batch for each group. On a CPU only.

    It stores at `plane`, `y`, `x` and `column`. The positions are cut into squares of four, and `left` has a row for
    each, with a run of `channels` for each of its 4 x 4 taps.
    """

    batch: Symbol
    square: Symbol
    column: Symbol
    plane: Symbol
    y: Symbol
    x: Symbol
    channels: Size
    left: Matrix
    panels: Buffer
    transformed: Buffer | None  # The same weights as `passes/winograd.py` leaves them, if they were prepacked.
    store: Store


@record
class Window:
    """One axis of a convolution. Tap `k < size` of `position` reads `position * stride + k * dilation - before`."""

    place: Symbol  # It runs over the input, which is padded with zeros.
    position: Symbol
    size: int
    stride: int
    dilation: int
    before: Size

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1


@record
class DirectConvolutionKernel:
    """Convolves `element`, of `image`, `channel` and the places, and stores at `output`. On a CPU only."""

    image: Symbol
    channel: Symbol
    output: Symbol
    windows: tuple[Window, ...]
    groups: int
    inputs: int  # Channels in one group.
    outputs: int
    element: Scalar
    panels: Buffer
    store: Store
    has_channels_in_lanes: bool  # Only if each group has one input and one output.


@record
class CorrelationKernel:
    """For each tap, sums `factor` at each position times `element` at the place that the tap reads. On a CPU only."""

    image: Symbol
    tap: Symbol
    channel: Symbol
    windows: tuple[Window, ...]
    element: Scalar
    factor: Scalar
    store: Store


@record
class Patches:
    """For each `step`, the runs of channels that it reads from an image and from the gradient of its convolution."""

    step: Symbol
    image: Matrix
    gradient: Matrix


@record
class WeightGradientKernel:
    """Sums an image's patches times the gradient over one `part` of the positions. On a CPU only.

    A `row` is an input channel of the group and a tap, and a `column` is an output channel of the group.
    """

    part: Symbol
    group: Symbol
    column: Symbol
    row: Symbol
    groups: int
    inputs: int  # Channels in one group.
    outputs: int
    taps: int
    positions: Patches
    squares: Patches | None  # For Winograd's form: 4 x 4 runs of the image, and 2 x 2 of the gradient.
    sides: tuple[Size, ...]  # The gradient's.
    store: Store


@record
class TransposeKernel:
    """Stores an `element` that lies along the rows so that it lies along the columns, or the reverse. On a CPU only."""

    batch: Symbol
    row: Symbol
    column: Symbol
    element: Scalar
    store: Store


@record
class AttentionKernel:
    """Stores a function of `softmax(queries @ keys.T * scale + bias) @ values`, at `head`, `query` and `column`."""

    head: Symbol
    query: Symbol
    key: Symbol
    feature: Symbol
    column: Symbol
    queries: Scalar
    keys: Scalar
    values: Scalar
    bias: Scalar | None
    scale: Scalar
    is_causal: bool
    store: Store
    length: Scalar | None = None  # How many queries and keys this head has, if fewer than all. Not for a GPU.
    factors: Scalar | None = None  # They multiply the weights after the softmax. Not for a GPU.
    group: Size = 1  # Each run of this many heads has the same keys and values.
    hidden: Scalar | None = None  # Where it is true, the score is the bias alone. Not for a GPU.
    is_safe: bool = True  # Whether a query whose scores are all -inf gets zeros, and not NaN. Not for a GPU.


@record
class AttentionGradientKernel(AttentionKernel):
    """The backward of attention, on a CPU only. `gradient` is the result's, and `store` gets that of the queries."""

    _: KW_ONLY
    gradient: Scalar
    of_keys: Store
    of_values: Store


Kernel: TypeAlias = (
    RowKernel | MatmulKernel | AttentionKernel | FourierKernel | PrefixKernel | SortKernel
    | DirectConvolutionKernel | CorrelationKernel | WeightGradientKernel | WinogradKernel | TransposeKernel
    | IntegerMatmulKernel | RotationKernel | InterleaveKernel
    | JoinKernel | CheckKernel | PythonKernel | BindKernel | LoopStartKernel | LoopEndKernel
)  # fmt: skip


_FIELD_NAMES: dict[type, tuple[str, ...]] = {Buffer: ()}


def field_names(item: object) -> tuple[str, ...]:
    """Returns the field names of a kernel or a piece of one. A buffer, a scalar or a size has none."""
    if type(item) not in _FIELD_NAMES:
        _FIELD_NAMES[type(item)] = tuple(field.name for field in fields(item)) if is_dataclass(item) else ()
    return _FIELD_NAMES[type(item)]


def parts_of(item: object) -> list[object]:
    """Returns the buffers, scalars, sizes and flags that a kernel or a piece of one is made of."""
    parts, pending = [], [item]
    while pending:
        if isinstance(item := pending.pop(), tuple):
            pending += item[::-1]
        elif names := field_names(item):
            pending += [getattr(item, name) for name in names[::-1]]
        else:
            parts.append(item)
    return parts


def scalars_of(item: object) -> Iterator[Scalar]:
    parts = parts_of(item)
    in_offsets = (value for part in parts if isinstance(part, Expr) for value in indirect_values(part))
    return walk(*(part for part in parts if isinstance(part, Scalar)), *in_offsets)


def symbols_read(item: object) -> set[Symbol]:
    """Returns the symbols that a kernel or a piece of one reads, with loop indices and those in their extents."""
    scalars = list(scalars_of(item))
    pending = [
        *parts_of(item),
        *map(size_of, scalars),
        *(i for x in scalars if isinstance(x, Reduce) for i in x.indices),
    ]
    found: set[Symbol] = set()
    while pending:
        if isinstance(size := pending.pop(), Expr):
            new = {atom for atom in atoms_of(size) if isinstance(atom, Symbol)} - found
            found |= new
            pending += (symbol.extent for symbol in new)
    return found


def loads_of(item: object) -> list[Load]:
    return [scalar for scalar in scalars_of(item) if isinstance(scalar, Load)]


def buffers_of(item: object) -> list[Buffer]:
    """Returns the buffers that a kernel or a piece of one touches, always in the same order."""
    kept = vars(item) if field_names(item) else {}  # It is frozen, and every later stage asks again.
    if "_buffers" not in kept:
        named = [part for part in parts_of(item) if isinstance(part, Buffer)]
        kept["_buffers"] = tuple(dict.fromkeys(named + [load.buffer for load in loads_of(item)]))
    return list(kept["_buffers"])
