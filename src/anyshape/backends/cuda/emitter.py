"""Triton code for scalar expressions, a tile of them at a time."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_

from anyshape.backends.cuda import elements
from anyshape.backends.cuda.indices import IndexEmitter, Mask, is_uniform
from anyshape.backends.cuda.routines import Routine, Source, Target
from anyshape.backends.cuda.writer import COLUMNS, INDEX, ROWS, Term
from anyshape.kernel.build import constant, identity_of
from anyshape.kernel.loops import Store
from anyshape.kernel.scalar import Apply, Branch, Buffer, Constant, IndexValue, Indirect, Load, Reduce, Scalar
from anyshape.shapes import Size, extent_of, is_nonnegative, round_up
from anyshape.shapes.expr import Atom, Monomial, atoms_of
from anyshape.tensor import DType

ALIGNMENT = 256
_MAY_TOUCH_MEMORY = re.compile(r"load\(|store\(|atomic_|:$")

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice
"""


class Emitter(IndexEmitter):
    def __init__(
        self,
        target: Target,
        buffers: Sequence[Buffer],
        fitting: Collection[Size] = (),
        multiples: Sequence[Monomial] = (),
    ) -> None:
        super().__init__(fitting, multiples)
        self.target = target
        self.accumulated: Term | None = None
        self.reduction_widths = {ROWS: 1, COLUMNS: 1}  # The lanes that a reduction takes of an axis that is free.
        self.loaded: set[Buffer] = set()  # From memory, and not from the registers of an earlier store.
        self._buffers = buffers
        self._pointers = {buffer: Term(f"b{position}") for position, buffer in enumerate(buffers)}
        self._scratch_bytes: Size = 0
        self._combiners: dict[str, str] = {}

    def reserve(self, buffer: Buffer, count: Size) -> None:
        """Places a buffer in the scratch memory, which the routines of one kernel share."""
        start = self.address(Term("scratch"), self._scratch_bytes)
        element = elements.memory_type(buffer.dtype)
        self._pointers[buffer] = self.writer.let(f"{{}}.to(tl.pointer_type({element}))", start)
        self._scratch_bytes += round_up(count * buffer.dtype.itemsize, ALIGNMENT)

    def routine(self, name: str, tasks: Size, warps: int = 4, stages: int = 1, registers: int | None = None) -> Routine:
        parameters = {f"b{position}": elements.pointer_type(b.dtype) for position, b in enumerate(self._buffers)}
        parameters |= {"scratch": "*u8", "report": "*i64"} | dict.fromkeys(map(str, self.numbers.values()), "i64")
        functions = [
            *((f"{combiner}(x, y)", [f"return {body}"]) for combiner, body in self._combiners.items()),
            (f"{name}({', '.join(parameters)})", self._body() or ["pass"]),
        ]
        text = "".join("\n    ".join([f"\n\n@triton.jit\ndef {head}:", *body]) + "\n" for head, body in functions)
        source = Source(name, _HEADER + text, tuple(parameters.values()), warps, stages, registers)
        return Routine(source, tasks, tuple(self.numbers), tuple(self.evaluated), self._scratch_bytes)

    def value(self, scalar: Scalar) -> Term:
        if scalar not in self.known:
            self.known[scalar] = self._scalar(scalar)
        return self.known[scalar]

    def constant(self, number: float, dtype: DType) -> Term:
        return elements.constant(self.writer, number, dtype)

    def combiner(self, function: str, dtype: DType) -> str:
        """Returns the name of a function of two elements, for a reduction or a scan."""
        name = f"{function}_{dtype.short}"
        self._combiners[name] = elements.template_of(function, dtype).format("x", "y")
        return name

    def or_else(self, masks: Sequence[Mask], value: Term, other: Term) -> Term:
        mask = self.all_of(masks)
        return self.writer.let("tl.where({}, {}, {})", mask, value, other) if mask else value

    def operand(self, scalar: Scalar) -> Term:
        """Returns a whole tile for a matrix product, with zeros in the idle lanes."""
        value = self.value(scalar)
        if not (isinstance(scalar, Load) and value.span == ROWS | COLUMNS):
            value = self.or_else(self.masks, value, self.constant(0, scalar.dtype))
        return self.spread(value, ROWS | COLUMNS)

    def place(self, buffer: Buffer, offset: Size, span: int = 0, is_read: bool = False) -> tuple[Term, Term | None]:
        """Returns an address for each lane, and the mask of those that may be touched."""
        address = self.address(self._pointers[buffer], offset)
        masks = self.masks_for(address.span) if is_read else list(self.masks)
        # A failed check does not stop the kernels behind it, and an empty axis has no index to be clamped to.
        extents = (extent_of(atom) for atom in atoms_of(offset) if isinstance(atom, Indirect))
        masks += [Mask(self.writer.let("{} > 0", self.typed(n))) for n in extents if not is_nonnegative(n - 1)]
        mask = self.all_of(masks)
        return self.spread(address, span | (mask.span if mask else 0)), mask

    def load(self, buffer: Buffer, offset: Size) -> Term:
        if kept := self.writer.recall((buffer, self.size(offset))):
            return kept
        self.loaded.add(buffer)
        if buffer not in self._pointers:  # Whoever emits it will see that it needs memory, and start again.
            return self.constant(0, buffer.dtype)
        address, mask = self.place(buffer, offset, is_read=True)
        other = "0.0" if buffer.dtype.is_floating_point else "0"
        bits = self.writer.let_here(f"tl.load({{}}{f', mask={mask}, other={other}' if mask else ''})", address)
        return self.writer.let("{} != 0", bits) if buffer.dtype is DType.bool else bits

    def store(self, store: Store) -> None:
        self.put(store.buffer, store.offset, self.value(store.value))

    def put(self, buffer: Buffer, offset: Size, value: Term) -> None:
        """A buffer with no memory keeps the value in registers alone."""
        self.writer.remember((buffer, self.size(offset)), value)
        if buffer in self._pointers:
            address, mask = self.place(buffer, offset, value.span)
            bits = self.writer.let("{}.to(tl.uint8)", value) if buffer.dtype is DType.bool else value
            self.writer.do(f"tl.store({address}, {bits}{f', mask={mask}' if mask else ''})")

    def _body(self) -> list[str]:
        """Returns the kernel's lines. Where launches overlap, indices are computed while the previous kernel runs."""
        lines = self.writer.lines
        if not self.target.overlaps_launches:
            return lines
        first = next((at for at, line in enumerate(lines) if _MAY_TOUCH_MEMORY.search(line)), len(lines))
        return [*lines[:first], "cuda.gdc_wait()", "cuda.gdc_launch_dependents()", *lines[first:]]

    def _atom(self, atom: Atom) -> Term:
        if not isinstance(atom, Indirect):
            return super()._atom(atom)
        last = self.size(extent_of(atom) - 1)
        return self.writer.let(f"tl.maximum(tl.minimum({{}}, {{}}), 0).to({INDEX})", self.value(atom.value), last)

    def _scalar(self, scalar: Scalar) -> Term:
        if isinstance(scalar, Constant):
            return self.constant(scalar.value, scalar.dtype)
        if isinstance(scalar, IndexValue):
            if is_uniform(scalar.size):
                return self.number(scalar.size)
            return self.writer.let("{}.to(tl.int64)", self.size(scalar.size))
        if isinstance(scalar, Load):
            return self.load(scalar.buffer, scalar.offset)
        if isinstance(scalar, Branch):
            return self._branch(scalar)
        if isinstance(scalar, Reduce):
            return self._reduce(scalar)
        if isinstance(scalar, Apply):
            return self._apply(scalar)
        assert self.accumulated is not None
        return self.accumulated

    def _apply(self, scalar: Apply) -> Term:
        source, sizes = scalar.operands[0].dtype, list(map(_as_size, scalar.operands))
        known = [size for size in sizes if size is not None]
        if scalar.dtype is DType.bool and len(known) == len(sizes) == 2 and not all(map(is_uniform, known)):
            return elements.apply(self.writer, scalar.function, source, *map(self.size, known))  # In fewer bits.
        if scalar.function == "add" and source is DType.float32 and (one := constant(1, source)) in scalar.operands:
            other = scalar.operands[scalar.operands[0] is one]
            if isinstance(other, Apply) and other.function == "erf":
                return elements.one_plus_erf(self.writer, self.value(other.operands[0]))
        operands = list(map(self.value, scalar.operands))
        if scalar.function == "cast":
            return elements.cast(self.writer, operands[0], source, scalar.dtype)
        if scalar.function == "bitcast":
            return self.writer.let(f"{{}}.to({elements.register_type(scalar.dtype)}, bitcast=True)", *operands)
        if scalar.function == "select":
            return self.writer.let("tl.where({}, {}, {})", *operands)
        return elements.apply(self.writer, scalar.function, source, *operands)

    def _branch(self, scalar: Branch) -> Term:
        condition, arms = self.value(scalar.operands[0]), []
        for taken, arm in zip((condition, self.writer.let("~{}", condition)), scalar.operands[1:], strict=True):
            with self.scope(Mask(taken)):
                arms.append(self.value(arm))
        return self.writer.let("tl.where({}, {}, {})", condition, *arms)

    def _reduce(self, scalar: Reduce) -> Term:
        """Emits a reduction. Its last loop runs along an axis that nothing else in it varies along, if there is one."""
        writer, (body,), function, dtype = self.writer, scalar.operands, scalar.function, scalar.dtype
        span = self.span_of(scalar.symbols)
        masks = self.masks_for(span)
        span = reduce(or_, (mask.term.span for mask in masks), span)
        axis = next((axis for axis in (COLUMNS, ROWS) if not span & axis and self.reduction_widths[axis] > 1), 0)
        with self.scope():
            self.masks, width = tuple(masks), self.reduction_widths.get(axis, 1)
            self.widths |= {axis: width} if axis else {}
            total = writer.variable(self.spread(self.value(identity_of(function, dtype)), span | axis))
            with self.nest(scalar.indices, axis, width):
                before = writer.read(total)
                combined = elements.apply(writer, function, dtype, before, self.value(body))
                writer.assign(total, self.or_else(self.masks[len(masks) :], combined, before))
        if not axis:
            return writer.read(total)
        along = f"{int(axis == COLUMNS)}, {self.combiner(function, dtype)}, keep_dims=True"
        along = along if span else f"None, {self.combiner(function, dtype)}"
        return writer.let(f"tl.reduce({{}}, {along})", writer.read(total), span=span)


def _as_size(scalar: Scalar) -> Size | None:
    if isinstance(scalar, Constant) and scalar.dtype is DType.int64:
        return scalar.value
    return scalar.size if isinstance(scalar, IndexValue) else None
