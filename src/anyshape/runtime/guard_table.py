"""The guard table: guards on Python objects and tensors, all of which one native call checks."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable, leave_if
from anyshape.backends.llvm.toolchain import Library
from anyshape.runtime.c_api import are_equal, linked, words_at
from anyshape.system import cpython
from anyshape.system.cpython import TUPLE_ITEMS, TUPLE_LENGTH

UNCHANGED, RAISED = -1, -2  # A guard check returns one of these, or the number of the first guard that failed.

_KIND, _SUBJECT, _EXPECTED, _FIRST, _SECOND, _GUARD_WORDS = range(6)
_AHEAD = 16  # How many guards ahead the check prefetches.
_REPLACEMENTS_KEPT = 4
_TAIL = array("q", [0] * (_AHEAD + 1) * _GUARD_WORDS)  # The end marker, and padding for the prefetch.
_CHECK = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class _Kind(IntEnum):
    END = 0
    DICT = 1
    KEYS = 2
    FIELD = 3
    TABLE = 4
    BYTES = 5
    SAME = 6
    EQUAL = 7
    SAME_ITEMS = 8


class GuardTable:
    """Add all the guards before the first check. The table keeps alive whatever they refer to."""

    def __init__(self) -> None:
        self._words = array("q", _TAIL)
        self._kept: list[object] = []
        self._replacements: dict[int, list[GuardTable]] = {}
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

    def same_dict(self, mapping: dict[Any, Any], keys_and_values: Sequence[object], anything: object) -> None:
        """Guards all the keys in order, and each value that is not given as `anything`."""
        self._kept += mapping, anything, (expected := tuple(keys_and_values))
        self._add(_Kind.DICT, id(mapping), id(expected), -1, id(anything))

    def same_entries(self, mapping: dict[str, Any], keys_and_values: Sequence[object], absent: object) -> None:
        """Guards only these keys. One whose value is given as `absent` must stay out of the dict."""
        self._kept += mapping, absent, (expected := tuple(keys_and_values))
        self._add(_Kind.KEYS, id(mapping), id(expected), -1, id(absent))

    def same_field(self, owner: object, position: int, expected: object, is_null: bool = False) -> None:
        """Guards a pointer in the object's own memory, at an offset in words."""
        self._kept += owner, expected
        self._add(_Kind.FIELD, id(owner), 0 if is_null else id(expected), position, 0)

    def same_bytes(self, expected: bytearray, holds: Callable[[bytearray], bool]) -> None:
        """Guards that memory is as `encode_bytes` listed it. If not, or if none is listed, `holds(expected)` decides.

        That may put a new list in `expected`.
        """
        self._add(*self._call(_Kind.BYTES, True, holds, [expected]))

    def same_field_behind(self, reference: weakref.ref[Any], position: int, expected: object) -> None:
        """Guards that an object is alive, and then a pointer in its memory. The table does not keep it alive."""
        self._kept += reference, expected
        self._add(_Kind.FIELD, id(reference), id(owner := reference()), cpython.REFERENT, 0)
        self._add(_Kind.FIELD, id(owner), id(expected), position, 0)

    def replace(self, number: int, table: GuardTable) -> None:
        """Puts a whole table in place of a guard. Other threads may be checking it, so recent ones are kept."""
        self._replacements[number] = [table, *self._replacements.get(number, ())][:_REPLACEMENTS_KEPT]
        guard = array("q", [_Kind.TABLE, table.address, 0, 0, 0])
        self._words[number * _GUARD_WORDS : (number + 1) * _GUARD_WORDS] = guard

    def _call(self, kind: _Kind, expected: object, read: object, arguments: Sequence[object]) -> list[int]:
        self._kept += expected, read, arguments
        return [kind, id(read), id(expected), *map(id, arguments), 0, 0][:_GUARD_WORDS]

    def _add(self, *guard: int) -> None:
        self._words[-len(_TAIL) : -len(_TAIL)] = array("q", guard)


def encode_bytes(pieces: Sequence[tuple[int, bytes]]) -> bytearray:
    """Takes addresses and the bytes there, which are compared in order until one differs."""
    return bytearray().join(array("q", [at, len(own)]).tobytes() + own + bytes(-len(own) % 8) for at, own in pieces)


def check_guards_address() -> int:
    """Returns the address of the native `check_guards(table)`, which needs the GIL."""
    return _library()["check_guards"]


def profile_hook_address() -> int:
    """Returns the address of a profile hook, whose argument is a tuple with a handler or None for each kind of event.

    A handler that raises stops the call that it was told of, and unlike `sys.setprofile`'s, the hook stays on.
    """
    return _library()["profile_hook"]


@cache
def _library() -> Library:
    module = Module()
    _define_dict_guard(module)
    _define_keys_guard(module)
    _define_profile_hook(module)
    _define_bytes_guard(module)
    _define_call_guard(module)
    function = Function(module, "check_guards", ["ptr"], "i64")
    number = Variable(function.integer(0))

    def guard() -> Pointer:
        return words_at(function.parameters[0]) + number.get() * _GUARD_WORDS

    with function.repeat_while(lambda: guard().load().differs(_Kind.END)):
        kind, holds = guard().load(), Variable(function.integer(0))
        # After a large model has run, none of these objects is in the cache.
        later = (guard() + (_AHEAD * _GUARD_WORDS + _SUBJECT)).of("ptr").load()
        words_at(later.equals(0).select(guard().address, later)).prefetch(level=1)  # Null would cost a page walk.
        subject = (guard() + _SUBJECT).of("ptr").load()
        with function.when(kind.equals(_Kind.FIELD)):
            field = (words_at(subject) + (guard() + _FIRST).load()).load()
            holds.set(field.equals((guard() + _EXPECTED).load()).cast("zext", "i64"))
        with function.when(kind.equals(_Kind.TABLE)):
            inner = function.call("check_guards", [subject], "i64")
            holds.set(inner.equals(RAISED).select(function.integer(-1), inner.equals(UNCHANGED).cast("zext", "i64")))
        tests = {"dict_holds": _Kind.DICT, "keys_hold": _Kind.KEYS, "bytes_hold": _Kind.BYTES}
        for name, own in tests.items():
            with function.when(kind.equals(own)):
                holds.set(function.call(name, [guard()], "i64"))
        with function.when((kind > _Kind.TABLE) & holds.get().equals(0)):
            holds.set(function.call("call_holds", [guard()], "i64"))
        with function.when(holds.get() < 1):
            function.leave(holds.get().equals(0).select(number.get(), RAISED))
        number.set(number.get() + 1)
    function.leave(UNCHANGED)
    return linked(module, ["check_guards", "profile_hook"], {})


def _guard_function(module: Module, name: str) -> tuple[Function, Pointer, Value, Pointer]:
    """Starts a function that returns 1 if a guard holds, 0 if not, and -1 with an exception set.

    Returns the function, the guard's words, its subject and its expected value.
    """
    function = Function(module, name, ["ptr"], "i64")
    guard = words_at(function.parameters[0])
    return function, guard, (guard + _SUBJECT).of("ptr").load(), words_at((guard + _EXPECTED).load())


@contextmanager
def _unless_unchanged(function: Function, guard: Pointer, mapping: Value) -> Iterator[None]:
    """A dict's guard remembers the dict's version when its items last matched, and skips them while that lasts."""
    version = None if (word := cpython.dict_version_word()) is None else (words_at(mapping) + word).load()
    if version:
        leave_if(version.equals((guard + _FIRST).load()), 1)
    yield
    if version:
        (guard + _FIRST).store(version)
    function.leave(1)


def _define_dict_guard(module: Module) -> None:
    function, guard, mapping, expected = _guard_function(module, "dict_holds")
    with _unless_unchanged(function, guard, mapping):
        length = (expected + TUPLE_LENGTH).load()
        leave_if((function.call("PyDict_Size", [mapping], "i64") * 2).differs(length))
        found = function.stack("i64", 3)
        found.store(0)
        with function.loop(0, length, 2) as position:
            function.call("PyDict_Next", [mapping, found, found + 1, found + 2], "i32")
            key, value = ((expected + (position + (TUPLE_ITEMS + word))).load() for word in (0, 1))
            leave_if((found + 1).load().differs(key))
            leave_if((found + 2).load().differs(value) & value.differs((guard + _SECOND).load()))


def _define_keys_guard(module: Module) -> None:
    function, guard, mapping, expected = _guard_function(module, "keys_hold")
    with _unless_unchanged(function, guard, mapping), function.loop(0, (expected + TUPLE_LENGTH).load(), 2) as position:
        pair = expected + (position + TUPLE_ITEMS)
        found = function.call("PyDict_GetItem", [mapping, pair.of("ptr").load()], "ptr").cast("ptrtoint", "i64")
        leave_if(found.equals(0).select((guard + _SECOND).load(), found).differs((pair + 1).load()))


def _define_profile_hook(module: Module) -> None:
    """It is in this module so that a first call compiles one module less."""
    function = Function(module, "profile_hook", ["ptr", "ptr", "i32", "ptr"], "i64")
    function.optimised_up_to = 0  # The Python that it calls takes far longer.
    handlers, frame, event, detail = function.parameters
    module.declare_data("_Py_NoneStruct")
    none = function.address_of("_Py_NoneStruct")
    handler = (words_at(handlers) + (event.cast("sext", "i64") + TUPLE_ITEMS)).of("ptr").load()
    leave_if(handler.equals(none))
    arguments = function.stack("ptr", 2)
    arguments.store(frame)
    (arguments + 1).store(detail.equals(0).select(none, detail))
    answer = function.call("PyObject_Vectorcall", [handler, arguments, 2, function.constant(0, "ptr")], "ptr")
    leave_if(answer.equals(0), -1)
    function.call("Py_DecRef", [answer])
    function.leave(0)


def _define_bytes_guard(module: Module) -> None:
    function, guard, _, _ = _guard_function(module, "bytes_hold")
    expected = (guard + _FIRST).of("ptr").load()
    words = words_at(function.call("PyByteArray_AsString", [expected], "ptr"))
    length, position = function.call("PyByteArray_Size", [expected], "i64") >> 3, Variable(function.integer(0))
    with function.repeat_while(lambda: position.get() < length):
        piece = words + position.get()
        size = (piece + 1).load()
        leave_if(function.call("memcmp", [piece.of("ptr").load(), piece + 2, size], "i32").differs(0))
        position.set(position.get() + ((size + 7) >> 3) + 2)
    function.leave(length.differs(0).cast("zext", "i64"))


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
