"""The guard table: guards on Python objects and tensors, all of which one native call checks."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable, leave_if
from anyshape.backends.llvm.toolchain import Library
from anyshape.runtime.c_api import TensorFunctions, are_equal, call_at, linked, words_at
from anyshape.system import cpython
from anyshape.system.cpython import TUPLE_ITEMS, TUPLE_LENGTH
from anyshape.tensor import dlpack_layout as dlpack

UNCHANGED, RAISED = -1, -2  # A guard check returns one of these, or the number of the first guard that failed.

_KIND, _SUBJECT, _EXPECTED, _FIRST, _SECOND, _GUARD_WORDS = range(6)
_AHEAD = 16  # How many guards ahead the check prefetches.
_TAIL = array("q", [0] * (_AHEAD + 1) * _GUARD_WORDS)  # The end marker, and padding for the prefetch.
_CHECK = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_VIEW = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


class _Kind(IntEnum):
    END = 0
    DICT = 1
    TENSOR = 2
    SAME = 3
    EQUAL = 4
    SAME_ITEMS = 5


class GuardTable:
    """Add all the guards before the first check. The table keeps alive whatever they refer to."""

    def __init__(self) -> None:
        self._words = array("q", _TAIL)
        self._kept: list[object] = []
        self._check = _CHECK(check_guards_address())

    def __len__(self) -> int:
        return (len(self._words) - len(_TAIL)) // _GUARD_WORDS

    @property
    def address(self) -> int:
        return self._words.buffer_info()[0]

    def first_failure(self) -> int:
        """Returns the number of the first guard that fails, or `UNCHANGED`. It raises what a guard raises."""
        return self._check(self.address)

    def same(self, expected: object, read: Callable[..., object], *arguments: object) -> None:
        """Guards that `read(*arguments) is expected`, for up to two arguments."""
        self._add(*self._call(_Kind.SAME, expected, read, arguments))

    def equal(self, expected: object, read: Callable[..., object], *arguments: object) -> None:
        self._add(*self._call(_Kind.EQUAL, expected, read, arguments))

    def steady(self, read: Callable[..., object], *arguments: object) -> None:
        """Guards that `read(*arguments)` stays equal to its present value."""
        self.equal(read(*arguments), read, *arguments)

    def same_items(self, iterable: object, items: Sequence[object]) -> None:
        self._add(*self._call(_Kind.SAME_ITEMS, tuple(items), tuple, [iterable]))

    def same_dict(self, mapping: dict[Any, Any], keys_and_values: Sequence[object]) -> None:
        self._kept += mapping, (expected := tuple(keys_and_values))
        self._add(_Kind.DICT, id(mapping), id(expected), -1, 0)

    def same_layout(self, tensor: object, functions: TensorFunctions) -> None:
        """Guards that the tensor keeps its present address, device, dtype, shape and strides."""
        view = (ctypes.c_int64 * dlpack.TENSOR_WORDS)()
        _VIEW(functions.view)(tensor, view)
        axes = ctypes.c_int64 * (view[dlpack.RANK_AND_DTYPE] & 0xFFFFFFFF)
        expected = array("q", view)
        for pair in zip(axes.from_address(view[dlpack.SHAPE]), axes.from_address(view[dlpack.STRIDES]), strict=True):
            expected.extend(pair)
        self._kept += tensor, expected
        self._add(_Kind.TENSOR, id(tensor), expected.buffer_info()[0], functions.view, 0)

    def replace(self, number: int, expected: object, read: Callable[[], object]) -> None:
        """Puts `same(expected, read)` in place of a guard. Other threads may be checking the table."""
        guard = array("q", self._call(_Kind.SAME, expected, read, ()))
        self._words[number * _GUARD_WORDS : (number + 1) * _GUARD_WORDS] = guard

    def _call(self, kind: _Kind, expected: object, read: object, arguments: Sequence[object]) -> list[int]:
        self._kept += expected, read, arguments
        return [kind, id(read), id(expected), *map(id, arguments), 0, 0][:_GUARD_WORDS]

    def _add(self, *guard: int) -> None:
        self._words[-len(_TAIL) : -len(_TAIL)] = array("q", guard)


def check_guards_address() -> int:
    """Returns the address of the native `check_guards(table)`, which needs the GIL."""
    return _library()["check_guards"]


@cache
def _library() -> Library:
    module = Module()
    _define_dict_guard(module)
    _define_tensor_guard(module)
    _define_call_guard(module)
    function = Function(module, "check_guards", ["ptr"], "i64")
    number = Variable(function.integer(0))

    def guard() -> Pointer:
        return words_at(function.parameters[0]) + number.get() * _GUARD_WORDS

    with function.repeat_while(lambda: guard().load().differs(_Kind.END)):
        kind, holds = guard().load(), Variable(function.integer(0))
        # After a large model has run, none of these objects is in the cache.
        words_at((guard() + (_AHEAD * _GUARD_WORDS + _SUBJECT)).of("ptr").load()).prefetch(level=1)
        tests = {"dict_holds": kind.equals(_Kind.DICT), "tensor_holds": kind.equals(_Kind.TENSOR)}
        for name, applies in (tests | {"call_holds": kind > _Kind.TENSOR}).items():
            with function.when(applies):
                holds.set(function.call(name, [guard()], "i64"))
        with function.when(holds.get() < 1):
            function.leave(holds.get().equals(0).select(number.get(), RAISED))
        number.set(number.get() + 1)
    function.leave(UNCHANGED)
    return linked(module, ["check_guards"], {})


def _guard_function(module: Module, name: str) -> tuple[Function, Pointer, Value, Pointer]:
    """Starts a function that returns 1 if a guard holds, 0 if not, and -1 with an exception set.

    Returns the function, the guard's words, its subject and its expected value.
    """
    function = Function(module, name, ["ptr"], "i64")
    guard = words_at(function.parameters[0])
    return function, guard, (guard + _SUBJECT).of("ptr").load(), words_at((guard + _EXPECTED).load())


def _define_dict_guard(module: Module) -> None:
    """A dict's guard remembers the dict's version when its items last matched, and skips them while that lasts."""
    function, guard, mapping, expected = _guard_function(module, "dict_holds")
    version = None if (word := cpython.dict_version_word()) is None else (words_at(mapping) + word).load()
    if version:
        leave_if(version.equals((guard + _FIRST).load()), 1)
    length = (expected + TUPLE_LENGTH).load()
    leave_if((function.call("PyDict_Size", [mapping], "i64") * 2).differs(length))
    found = function.stack("i64", 3)
    found.store(0)
    with function.loop(0, length, 2) as position:
        function.call("PyDict_Next", [mapping, found, found + 1, found + 2], "i32")
        pair = expected + (position + TUPLE_ITEMS)
        leave_if((found + 1).load().differs(pair.load()) | (found + 2).load().differs((pair + 1).load()))
    if version:
        (guard + _FIRST).store(version)
    function.leave(1)


def _define_tensor_guard(module: Module) -> None:
    function, guard, tensor, expected = _guard_function(module, "tensor_holds")
    view = function.stack("i64", dlpack.TENSOR_WORDS)
    leave_if(call_at(function, (guard + _FIRST).load(), [tensor, view], "i32").differs(0), -1)
    for word in dlpack.DATA, dlpack.DEVICE, dlpack.RANK_AND_DTYPE, dlpack.BYTE_OFFSET:
        leave_if((view + word).load().differs((expected + word).load()))
    with function.loop(0, (view + dlpack.RANK_AND_DTYPE).load() & 0xFFFFFFFF) as axis:
        for offset, word in enumerate([dlpack.SHAPE, dlpack.STRIDES], dlpack.TENSOR_WORDS):
            leave_if((words_at((view + word).load()) + axis).load().differs((expected + (axis * 2 + offset)).load()))
    function.leave(1)


def _define_call_guard(module: Module) -> None:
    function, guard, read, expected = _guard_function(module, "call_holds")
    kind, arguments, count = guard.load(), function.stack("i64", 2), function.integer(0)
    for position, word in enumerate([_FIRST, _SECOND]):  # Copied, since the guard may be replaced during the call.
        (arguments + position).store(argument := (guard + word).load())
        count = count + argument.differs(0).cast("zext", "i64")
    found = function.call("PyObject_Vectorcall", [read, arguments, count, function.constant(0, "ptr")], "ptr")
    leave_if(found.equals(0), -1)
    holds = Variable(found.equals(expected.address).cast("zext", "i64"))
    with function.when(kind.equals(_Kind.EQUAL)):
        holds.set(are_equal(found, expected))
    with function.when(kind.equals(_Kind.SAME_ITEMS)):
        length = (expected + TUPLE_LENGTH).load()
        with function.when((words_at(found) + TUPLE_LENGTH).load().equals(length)):
            order = function.call("memcmp", [words_at(found) + TUPLE_ITEMS, expected + TUPLE_ITEMS, length * 8], "i32")
            holds.set(order.equals(0).cast("zext", "i64"))
    function.call("Py_DecRef", [found])
    function.leave(holds.get())
