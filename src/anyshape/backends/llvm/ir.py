"""Builds LLVM IR as text, which is several times as fast as building objects."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

Operand: TypeAlias = "Value | int | float"

_INTRINSIC_SUFFIX = {"float": "f32", "double": "f64"}
_GLOBAL = re.compile(r"@([\w.]+)")


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


class Value:
    """A scalar if `lanes` is 0, else a vector. Operations broadcast scalars and Python numbers."""

    __slots__ = ("element", "function", "lanes", "name")

    def __init__(self, function: Function, name: str, element: str, lanes: int = 0) -> None:
        self.function, self.name, self.element, self.lanes = function, name, element, lanes

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}> {self.name}" if self.lanes else f"{self.element} {self.name}"

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _INTRINSIC_SUFFIX

    @property
    def suffix(self) -> str:
        """Returns the type as it is written in the name of an intrinsic."""
        return (f"v{self.lanes}" if self.lanes else "") + _INTRINSIC_SUFFIX.get(self.element, self.element)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.function.constant(other, self.element, self.lanes)

    def binary(self, instruction: str, other: Operand, element: str | None = None) -> Value:
        left, right = self, self.like(other)
        if left.lanes != right.lanes:
            left, right = widened(left, right)
        return self.function.emit(f"{instruction} {left}, {right.name}", element or self.element, left.lanes)

    def compare(self, predicate: str, other: Operand) -> Value:
        return self.binary(f"{'fcmp' if self.is_float else 'icmp'} {predicate}", other, "i1")

    def __add__(self, other: Operand) -> Value:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        """The dividend must not be negative, and the divisor must be positive."""
        return self.binary("udiv", other)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __invert__(self) -> Value:
        return self.binary("xor", -1)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("olt" if self.is_float else "slt", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("ogt" if self.is_float else "sgt", other)

    def equals(self, other: Operand) -> Value:
        return self.compare("oeq" if self.is_float else "eq", other)

    def differs(self, other: Operand) -> Value:
        return self.compare("une" if self.is_float else "ne", other)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """At least one choice must be a Value, to give the type."""
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        condition, first, second = widened(self, typed.like(if_true), typed.like(if_false))
        return self.function.emit(f"select {condition}, {first}, {second}", typed.element, first.lanes)

    def at_most(self, limit: Operand) -> Value:
        """Returns the minimum, in one instruction. A NaN in `self` is kept."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).select(limit, self)

    def cast(self, instruction: str, element: str) -> Value:
        return self.function.emit(f"{instruction} {self} to {type_of(element, self.lanes)}", element, self.lanes)

    def frozen(self) -> Value:
        """Returns the value through `freeze`, so it is never poison, and LLVM cannot see how it was computed."""
        return self.function.emit(f"freeze {self}", self.element, self.lanes)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        operands = widened(self, *map(self.like, others))
        return self.function.call(f"llvm.{name}.{operands[0].suffix}", operands, self.element, operands[0].lanes)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """Returns `self * factor + addend`: one instruction where the processor has it, and never a library call."""
        return self.intrinsic("fmuladd", factor, addend)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.function, f"splat ({self})", self.element, lanes)
        vector = type_of(self.element, lanes)
        first = self.function.emit(f"insertelement {vector} poison, {self}, i32 0", self.element, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The lanes of `other` are numbered after those of `self`."""
        indices = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        second = other or f"{self.type} poison"
        return self.function.emit(f"shufflevector {self}, {second}, {indices}", self.element, len(order))

    def lane(self, number: int) -> Value:
        return self.function.emit(f"extractelement {self}, i32 {number}", self.element)

    def across(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the lanes into a scalar."""
        vector = self
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector.lane(0) if self.lanes else self

    def any(self) -> Value:
        return self.function.call(f"llvm.vector.reduce.or.{self.suffix}", [self], "i1") if self.lanes else self


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = Value(scalars[0].function, "poison", scalars[0].element, len(scalars))
    for lane, scalar in enumerate(scalars):
        vector = vector.function.emit(f"insertelement {vector}, {scalar}, i32 {lane}", vector.element, vector.lanes)
    return vector


def widened(*values: Value) -> list[Value]:
    lanes = max([value.lanes for value in values])
    return [value.splat(lanes) for value in values]


class Pointer:
    """An address of elements of one type. Adding a vector to it gives one address for each lane."""

    __slots__ = ("address", "element")

    def __init__(self, address: Value, element: str) -> None:
        self.address, self.element = address, element

    def __add__(self, count: Value | int) -> Pointer:
        function = self.address.function
        count = function.integer(count)
        lanes = max(count.lanes, self.address.lanes)
        address = function.emit(f"getelementptr {self.element}, {self.address}, {count}", "ptr", lanes)
        return Pointer(address, self.element)

    def of(self, element: str) -> Pointer:
        return Pointer(self.address, element)

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """Lanes outside the mask are zero, and their memory is not touched."""
        function = self.address.function
        if mask is None and not self.address.lanes:
            return function.emit(f"load {type_of(self.element, lanes)}, {self.address}, align 1", self.element, lanes)
        zeros = function.constant(0, self.element, lanes)
        name, arguments = self._masked("load", "gather", zeros, mask)
        return function.call(name, [*arguments, zeros], self.element, lanes)

    def store(self, value: Operand, mask: Value | None = None) -> None:
        function = self.address.function
        value = value if isinstance(value, Value) else function.constant(value, self.element)
        if mask is None and not self.address.lanes:
            function.do(f"store {value}, {self.address}, align 1")
        else:
            name, arguments = self._masked("store", "scatter", value, mask)
            function.call(name, [value, *arguments])

    def clear(self, size_in_bytes: Value | int) -> None:
        function = self.address.function
        zero, is_volatile = function.constant(0, "i8"), function.constant(False, "i1")
        function.call("llvm.memset.p0.i64", [self, zero, size_in_bytes, is_volatile])

    def prefetch(self, level: int = 2) -> None:
        """Prefetches into that level of the cache. The address need not exist."""
        function = self.address.function
        function.call("llvm.prefetch.p0", [self, *(function.constant(option, "i32") for option in (0, 4 - level, 1))])

    def _masked(self, adjacent: str, scattered: str, data: Value, mask: Value | None) -> tuple[str, list[Value]]:
        function, lanes = self.address.function, self.address.lanes
        name = f"{scattered}.{data.suffix}.v{lanes}p0" if lanes else f"{adjacent}.{data.suffix}.p0"
        alignment = {"float": 4, "double": 8}.get(self.element) or int(self.element[1:]) // 8
        mask = mask or function.constant(1, "i1", data.lanes)
        return f"llvm.masked.{name}", [self.address, function.constant(alignment, "i32"), mask]


class Variable:
    """A stack slot that LLVM turns into a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = initial.function.stack(initial.type, 1).of(initial.element)
        self._lanes = initial.lanes
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._lanes)

    def set(self, value: Operand) -> None:
        self._slot.store(value.splat(self._lanes) if isinstance(value, Value) else value)


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[str], returns: str = "void") -> None:
        self.module, self.name, self.returns = module, name, returns
        self.parameters = [Value(self, f"%a{position}", element) for position, element in enumerate(parameters)]
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self.do = self._lines.append
        self.optimised_up_to = math.inf  # In lines. LLVM translates a longer function as it is, in linear time.
        self.is_routine = False  # Whether many programs have this same function, so that its code is worth keeping.
        module.functions[name] = self

    def __str__(self) -> str:
        header = f"define {self.returns} @{self.name}({', '.join(map(str, self.parameters))}) nounwind noinline"
        return f"{header} {{\n{self.body}{'ret void' if self.returns == 'void' else 'unreachable'}\n}}"

    def __len__(self) -> int:
        return len(self._prologue) + len(self._lines) + 1

    @property
    def body(self) -> str:
        return "\n".join([*self._prologue, *self._lines, ""])

    @body.setter
    def body(self, text: str) -> None:
        self._prologue[:], self._lines[:] = [], text.splitlines()

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Puts straight-line code at the start of the function, so that its values can be used anywhere."""
        outer, self.do = self.do, self._prologue.append
        yield
        self.do = outer

    @property
    def declaration(self) -> str:
        return f"declare {self.returns} @{self.name}({', '.join(parameter.type for parameter in self.parameters)})"

    def emit(self, text: str, element: str, lanes: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {text}")
        return Value(self, name, element, lanes)

    def constant(self, number: float, element: str, lanes: int = 0) -> Value:
        if element in _INTRINSIC_SUFFIX:  # LLVM writes every float as the bits of the equal double.
            text = "0x" + struct.pack(">d", np.float32(number) if element == "float" else number).hex()
        else:
            text = "null" if element == "ptr" else str(bool(number)).lower() if element == "i1" else str(int(number))
        return Value(self, f"splat ({element} {text})" if lanes else text, element, lanes)

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self, str(int(number)), "i64")

    def lane_numbers(self, lanes: int, step: int = 1, element: str = "i64") -> Value:
        numbers = Value(self, f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>", element, lanes)
        return numbers if step == 1 else numbers * step  # Functions that differ in one literal can be merged.

    def stack(self, element: str, count: int) -> Pointer:
        address = Value(self, f"%v{next(self._numbers)}", "ptr")
        self._prologue.append(f"{address.name} = alloca [{count} x {element}]" + (", align 64" if count > 1 else ""))
        return Pointer(address, element)

    def address_of(self, name: str) -> Value:
        return Value(self, f"@{name}", "ptr")

    def call(
        self, callee: str | Value, arguments: Sequence[Value | Pointer | int], returns: str = "void", lanes: int = 0
    ) -> Value:
        values = [item.address if isinstance(item, Pointer) else self.integer(item) for item in arguments]
        result = type_of(returns, lanes)
        if isinstance(callee, str):
            self.module.declare(callee, result, [value.type for value in values])
            callee = self.address_of(callee)
        text = f"call {result} {callee.name}({', '.join(map(str, values))})"
        if returns != "void":
            return self.emit(text, returns, lanes)
        self.do(text)
        return Value(self, "poison", "void")

    def leave(self, result: Value | int | None = None) -> None:
        self.do("ret void" if result is None else f"ret {self.integer(result)}")
        self.do(f"after{next(self._numbers)}:")

    @contextmanager
    def when(self, condition: Value, then_go_to: str | None = None) -> Iterator[None]:
        number = next(self._numbers)
        self.do(f"br {condition}, label %then{number}, label %end{number}\nthen{number}:")
        yield
        self.do(f"br label %{then_go_to or f'end{number}'}\nend{number}:")

    def either(self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        joined = f"joined{next(self._numbers)}"
        with self.when(condition, then_go_to=joined):
            if_true()
        if_false()
        self.do(f"br label %{joined}\n{joined}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = f"head{next(self._numbers)}"
        self.do(f"br label %{head}\n{head}:")
        with self.when(condition(), then_go_to=head):
            yield

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        index = Variable(self.integer(start))
        with self.repeat_while(lambda: index.get() < stop):
            current = index.get()
            yield current
            index.set(current.binary("add nsw", step))


def leave_if(condition: Value, result: Value | int = 0) -> None:
    with condition.function.when(condition):
        condition.function.leave(result)


class Part(NamedTuple):
    """Some functions of a module, which can be compiled apart from the others."""

    text: str
    is_optimised: bool = True
    is_routine: bool = False


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._globals: dict[str, str] = {}

    def declare(self, name: str, returns: str, parameters: Sequence[str]) -> None:
        self._globals[name] = f"declare {returns} @{name}({', '.join(parameters)})"

    def declare_data(self, name: str) -> None:
        self._globals[name] = f"@{name} = external global i8"

    def define_variable(self, name: str) -> None:
        """Defines a word that starts at zero. Only one function may use it, since each part has its own."""
        self._globals[name] = f"@{name} = internal global i64 0"

    def define_integers(self, name: str, numbers: Sequence[int]) -> None:
        items = ", ".join(f"i64 {number}" for number in numbers)
        self._globals[name] = f"@{name} = private constant [{len(numbers)} x i64] [{items}]"

    def __str__(self) -> str:
        return self._text_of(list(self.functions.values()))

    def parts(self, most: int, least_lines: int) -> list[Part]:
        """Splits the module. Each routine is one part, and so is all that is not to be optimised.

        The rest comes last, in at most `most` parts of about equal length.
        """
        routines = [function for function in self.functions.values() if function.is_routine]
        plain = [function for function in self.functions.values() if len(function) > function.optimised_up_to]
        rest = [f for f in self.functions.values() if not f.is_routine and len(f) <= f.optimised_up_to]
        count = max(min(most, sum(map(len, rest)) // least_lines), 1)
        groups: list[list[Function]] = [[] for _ in range(count)]
        lengths = [0] * count
        for function in sorted(rest, key=len, reverse=True):
            shortest = lengths.index(min(lengths))
            groups[shortest].append(function)
            lengths[shortest] += len(function)
        return [
            *(Part(self._text_of([function]), is_routine=True) for function in routines),
            *([Part(self._text_of(plain), is_optimised=False)] if plain else []),
            *(Part(self._text_of(group)) for group in groups if group),
        ]

    def _text_of(self, functions: Sequence[Function]) -> str:
        text, defined = "\n".join(map(str, functions)), {function.name for function in functions}
        used = (name for name in dict.fromkeys(_GLOBAL.findall(text)) if name not in defined)
        others = (self.functions[name].declaration if name in self.functions else self._globals[name] for name in used)
        return "\n".join([*others, text])
