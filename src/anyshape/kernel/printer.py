"""A kernel as text that reads like Python. Buffers are numbered within it, so equal kernels give equal text."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import fields

from anyshape.kernel.loops import Kernel, Matrix, Nest, RowKernel, Store, buffers_of, parts_of, scalars_of
from anyshape.kernel.scalar import Apply, Branch, Buffer, Indirect, Reduce, Scalar, size_of
from anyshape.shapes import Expr, Symbol
from anyshape.shapes.expr import atoms_of

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_NUMBERED = re.compile(r"\b(buffer|row|indirect)\d+\b")


def kind_of(kernel: Kernel) -> str:
    return re.sub(r"(?<=.)([A-Z])", r" \1", type(kernel).__name__.removesuffix("Kernel")).lower()


def format_kernel(kernel: Kernel) -> str:
    lines = _row_lines(kernel) if isinstance(kernel, RowKernel) else _field_lines(kernel)
    names = {str(buffer): f"{'local' if buffer.is_local else 'b'}{i}" for i, buffer in enumerate(buffers_of(kernel))}
    return _NUMBERED.sub(lambda found: names.setdefault(found[0], f"at{len(names)}"), "\n".join(lines))


def _row_lines(kernel: RowKernel) -> list[str]:
    lines = [] if kernel.runs == 1 else [f"# runs {kernel.runs} times"]
    lines.append(f"for {_loop(kernel.row)}:  # in parallel")
    for nest in kernel.nests:
        loops = [f"    for {', '.join(map(_loop, nest.loops))}:"] if nest.loops else []
        formatter = _Formatter(nest)
        store = formatter.format(nest.store)
        lines += [*loops, *("    " * (1 + len(loops)) + line for line in (store, *formatter.definitions))]
    return lines


def _field_lines(kernel: Kernel) -> list[str]:
    formatter, values = _Formatter(kernel), {field.name: getattr(kernel, field.name) for field in fields(kernel)}
    loops = {name: value for name, value in values.items() if isinstance(value, Symbol) and value.text == name}
    lines = [f"{name}: {formatter.format(value)}" for name, value in values.items() if name not in loops]
    header = f"{kind_of(kernel)}{' over ' * bool(loops)}{', '.join(map(_loop, loops.values()))}:"
    return [header, *(f"    {line}" for line in (*lines, *formatter.definitions))]


def _loop(index: Symbol) -> str:
    return f"{index} < {index.extent}"


class _Formatter:
    """Names what is used twice: written out in full, an expression may grow exponentially."""

    def __init__(self, item: Kernel | Nest) -> None:
        scalars = list(scalars_of(item))
        self._uses = Counter(operand for scalar in scalars for operand in scalar.operands)
        self._names: dict[Scalar, str] = {}
        self.definitions: list[str] = []
        sizes = (size for size in (*parts_of(item), *map(size_of, scalars)) if isinstance(size, Expr))
        for index in dict.fromkeys(atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Indirect)):
            self.definitions.append(f"  where {index} = {self.format(index.value)}")

    def format(self, item: object) -> str:
        if isinstance(item, Store):
            return f"{item.buffer}[{item.offset}] {item.function or ''}= {self.format(item.value)}"
        if isinstance(item, Matrix):
            text = f"{item.buffer}[{item.offset}::{item.step}], in rows {item.stride} apart"
            text += f", for {', '.join(map(_loop, item.taps))}" if item.taps else ""
            return text + "".join(f" if 0 <= {position} < {limit}" for position, limit in item.limits)
        if isinstance(item, tuple):
            return ", ".join(map(self.format, item))
        if isinstance(item, Buffer) or not isinstance(item, Scalar) or not item.operands:
            return str(item)
        if item not in self._names:
            text = self._compound(item, [self.format(operand) for operand in item.operands])
            if self._uses[item] < 2:
                return text
            self._names[item] = f"t{len(self._names)}"
            self.definitions.append(f"  where {self._names[item]} = {text}")
        return self._names[item]

    @staticmethod
    def _compound(scalar: Scalar, operands: list[str]) -> str:
        if isinstance(scalar, Branch):
            return "({1} if {0} else {2})".format(*operands)
        if isinstance(scalar, Reduce):
            return f"reduce({scalar.function}, {operands[0]} for {', '.join(map(_loop, scalar.indices))})"
        assert isinstance(scalar, Apply)
        if scalar.function in _OPERATORS:
            return f"({operands[0]} {_OPERATORS[scalar.function]} {operands[1]})"
        return f"{scalar.dtype if scalar.function == 'cast' else scalar.function}({', '.join(operands)})"
