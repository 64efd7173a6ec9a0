"""The native trampoline: a whole call, from Python's arguments through the guards and the program to tensors.

One function serves all signatures. A table tells it what each argument and each of their parts must be, and where in
the frame it goes. For a call with stateful arguments, it only reads the arguments and checks the guards.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from anyshape.backends.host import abi
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable, leave_if
from anyshape.backends.llvm.toolchain import Library
from anyshape.runtime.c_api import (
    StorageFields,
    TensorFunctions,
    are_equal,
    call_at,
    emit_make_resizable,
    leave_if_beyond_storage,
    linked,
    words_at,
)
from anyshape.runtime.executable import address_of
from anyshape.runtime.guard_table import UNCHANGED, GuardTable, check_guards_address
from anyshape.system import cpython
from anyshape.system.cpython import TUPLE_ITEMS
from anyshape.tensor import dlpack_layout as dlpack


class Kind(IntEnum):
    """From `MUTABLE` on, no object may be met twice."""

    CONSTANT = 0
    VALUE = 1  # An equal value of the same type will do.
    INTEGER = 2
    FLOAT = 3
    TUPLE = 4
    MUTABLE = 5  # This is a list or a dict.
    OBJECT = 6
    TENSOR = 7


class Fetch(IntEnum):
    """How a value is found."""

    GIVEN = 0  # It is `args` or `kwargs`.
    ITEM = 1
    ENTRY = 2  # It is the next value of a dict.
    ATTRIBUTES = 3


class Parameter(NamedTuple):
    """What one value must be. Each field is a word."""

    kind: Kind
    fetch: Fetch
    parent: int  # This is an earlier parameter.
    key: int  # This is a position, or the address of a dict's key.
    expected: int  # This is the address of a constant, and otherwise that of the type.
    detail: int  # This is a container's length, the address of a value, or the stride of a dense tensor's last axis.
    word: int = 0  # A number, or a tensor's first size, goes to this word of the frame.
    address: int = 0  # A tensor's address goes to this word, unless it is in a KV-cache buffer.
    rank_and_dtype: int = 0
    needs_grad: int = 0  # This is the address of a bool.


class TensorAccess(NamedTuple):
    """How to read and make one library's tensors. Its callables say what DLPack does not."""

    functions: TensorFunctions
    dense: Callable[[Any], Any]
    needs_grad: Callable[[Any], bool] | None = None
    negates: Callable[[Any], bool] | None = None
    has_byte_strides: bool = False
    storage_fields: StorageFields | None = None


_COUNT, _TEMPLATE, _LARGEST, _RETURNED, _FIRST_OUTPUT, _END_OF_OUTPUTS, _FRAME_WORDS, _ENTRY = range(8)
_VIEW, _WRAP_OUTPUT, _DENSE, _NEEDS_GRAD, _NEGATES, _GUARDS = range(8, 14)
_STORAGE_FIELDS = _GUARDS + 2
_PARAMETERS = _STORAGE_FIELDS + len(StorageFields._fields)
_WEIGHT_GUARDS, _WEIGHT_TABLE = range(2)
_WIDTH = len(Parameter._fields)


def trampoline(
    parameters: Sequence[Parameter],
    largest_integer: int,
    frame: tuple[int, slice, int],
    entry: int,
    access: TensorAccess,
    guards: Sequence[GuardTable],
) -> Callable[[tuple[Any, ...], dict[str, Any], int, int], list[Any] | None]:
    """Returns `enter(args, kwargs, the arena's address, the weights' summary)`, which gives None if anything is amiss.

    Its list has the value of each parameter, then as many copies, then the values of the symbols, and last the outputs.
    `frame` is the count of symbols, the outputs and the length. With no `entry` nothing runs, and the inputs' addresses
    follow the symbols. There are at most two guard tables. The caller keeps alive all that an address names.
    """
    symbols, outputs, words = frame
    if not entry:
        symbols, outputs = outputs.start - abi.HEADER_WORDS, slice(words, words)
    template = (None,) * (2 * len(parameters) + 1 + outputs.stop - outputs.start)
    table = array("q", [len(parameters), id(template), largest_integer, symbols, outputs.start, outputs.stop])
    table.extend([words, entry, *access.functions, *(id(ask) if ask else 0 for ask in access[1:4])])
    table.extend([*(one.address for one in guards), 0, 0][:2])
    table.extend(access.storage_fields or [0] * len(StorageFields._fields))
    table.extend(word for parameter in parameters for word in parameter)
    return cpython.new_builtin(address_of(_definition()[0]), (address_of(table), table, access, guards, template), None)


@cache
def _definition() -> tuple[array[int], Library, object]:
    """Returns a `PyMethodDef`, and what it points to."""
    module = Module()
    _define_tensor_reader(module)
    _define_argument_reader(module)
    _define_run(module)
    _define_enter(module)
    library, name = (
        linked(module, ["enter"], {"check_guards": check_guards_address()}),
        ctypes.create_string_buffer(b"enter"),
    )
    return array("q", [ctypes.addressof(name), library["enter"], cpython.METH_FASTCALL, 0]), library, name


def _ask(function: Function, callable_: Pointer, argument: Value) -> Value:
    """Calls Python, and returns a new reference. The function returns zero if the call raises."""
    answer = function.call("PyObject_CallOneArg", [callable_.of("ptr").load(), argument], "ptr")
    leave_if(answer.equals(0))
    return answer


def _ask_bool(function: Function, callable_: Pointer, argument: Value) -> Value:
    """Returns the address of the answer, or zero if the library has nothing to ask."""
    address = Variable(function.integer(0))
    with function.when(callable_.load().differs(0)):
        function.call("Py_DecRef", [answer := _ask(function, callable_, argument)])
        address.set(answer.cast("ptrtoint", "i64"))
    return address.get()


def _fields(parameter: Pointer) -> dict[str, Value]:
    return {name: (parameter + word).load() for word, name in enumerate(Parameter._fields)}


def _put(found: Pointer, position: Value, item: Value) -> None:
    """The list takes over the new reference. The function gives zero if there is none."""
    leave_if(item.equals(0))
    item.function.call("PyList_SetItem", [found, position, item], "i32")


def _define_tensor_reader(module: Module) -> None:
    """`read_tensor(table, parameter, tensor, frame, list, position for a copy)` gives whether it fits."""
    function = Function(module, "read_tensor", [*["ptr"] * 5, "i64"], "i64")
    table, parameter, _, frame, found = map(words_at, function.parameters[:5])
    tensor, view, fields = function.parameters[2], function.stack("i64", dlpack.TENSOR_WORDS), _fields(parameter)
    leave_if(call_at(function, (table + _VIEW).load(), [tensor, view], "i32").differs(0))
    leave_if(((view + dlpack.DEVICE).load() & 0xFFFFFFFF).differs(dlpack.DEVICE_CPU))
    leave_if((view + dlpack.RANK_AND_DTYPE).load().differs(fields["rank_and_dtype"]))
    leave_if(_ask_bool(function, table + _NEEDS_GRAD, tensor).differs(fields["needs_grad"]))
    is_dense, span = Variable(function.constant(True, "i1")), Variable(function.integer(1))
    rank, elements = fields["rank_and_dtype"] & 0xFFFFFFFF, Variable(fields["detail"])
    with function.loop(0, rank) as from_the_end:
        axis = rank - from_the_end - 1
        size, stride = ((words_at((view + word).load()) + axis).load() for word in (dlpack.SHAPE, dlpack.STRIDES))
        (frame + (fields["word"] + axis)).store(size)
        is_dense.set(is_dense.get() & (size.equals(1) | stride.equals(elements.get())))
        elements.set(elements.get() * size)
        span.set(span.get() + (size - 1) * stride)
    with function.when(elements.get().differs(0)):
        first = (view + dlpack.DATA).load() + (view + dlpack.BYTE_OFFSET).load()
        bits = (view + dlpack.RANK_AND_DTYPE).load() >> 40 & 0xFF
        leave_if_beyond_storage(table + _STORAGE_FIELDS, tensor, first + span.get() * (bits >> 3))
    leave_if(fields["address"].equals(0), 1)

    module.declare_data("_Py_TrueStruct")
    is_true = function.address_of("_Py_TrueStruct").cast("ptrtoint", "i64")
    is_negated = _ask_bool(function, table + _NEGATES, tensor).equals(is_true)
    with function.when((is_negated | ~is_dense.get()) & elements.get().differs(0)):
        _put(found, function.parameters[5], dense := _ask(function, table + _DENSE, tensor))
        leave_if(call_at(function, (table + _VIEW).load(), [dense, view], "i32").differs(0))
    leave_if((view + dlpack.DATA).load().equals(0) & elements.get().differs(0))
    (frame + fields["address"]).store((view + dlpack.DATA).load() + (view + dlpack.BYTE_OFFSET).load())
    function.leave(1)


def _define_argument_reader(module: Module) -> None:
    """`read_arguments(table, args and kwargs, frame, list, three words for each parameter)` gives whether they fit."""
    function = Function(module, "read_arguments", ["ptr"] * 5, "i64")
    table, given, frame, found, values = map(words_at, function.parameters)
    count, entry, met = (table + _COUNT).load(), function.stack("i64", 2), Variable(function.integer(0))
    cursors, distinct = values + count, values + count * 2
    with function.loop(0, count) as place:
        fields = _fields(parameter := table + (place * _WIDTH + _PARAMETERS))
        kind, fetch, key, own = fields["kind"], fields["fetch"], fields["key"], (values + place).of("ptr")
        parent = (values + fields["parent"]).of("ptr").load()
        with function.when(fetch.equals(Fetch.GIVEN)):
            own.store((given + key).load())
            function.call("Py_IncRef", [own.load()])
        with function.when(fetch.equals(Fetch.ITEM)):
            own.store(function.call("PySequence_GetItem", [parent, key], "ptr"))
        with function.when(fetch.equals(Fetch.ENTRY)):
            has_more = function.call("PyDict_Next", [parent, cursors + fields["parent"], entry, own], "i32")
            leave_if(has_more.equals(0) | entry.load().differs(key))
            function.call("Py_IncRef", [own.load()])
        with function.when(fetch.equals(Fetch.ATTRIBUTES)):
            own.store(function.call("PyObject_GenericGetDict", [parent, function.constant(0, "ptr")], "ptr"))
        _put(found, place, value := own.load())

        identity, word = value.cast("ptrtoint", "i64"), frame + fields["word"]
        seen = kind.equals(Kind.CONSTANT).select(identity, (words_at(value) + cpython.OBJECT_TYPE).load())
        leave_if(seen.differs(fields["expected"]))
        with function.when(kind.equals(Kind.VALUE)):
            leave_if(are_equal(value, words_at(fields["detail"])) < 1)
        with function.when(kind.equals(Kind.INTEGER)):
            number, largest = function.call("PyLong_AsLongLong", [value], "i64"), (table + _LARGEST).load()
            leave_if((number > largest) | (number + largest < 0))
            leave_if(function.call("PyErr_Occurred", [], "ptr").differs(0))
            word.store(number)
        with function.when(kind.equals(Kind.FLOAT)):
            word.store(function.call("PyFloat_AsDouble", [value], "double"))
        with function.when(kind.equals(Kind.TUPLE) | kind.equals(Kind.MUTABLE)):
            leave_if(function.call("PyObject_Size", [value], "i64").differs(fields["detail"]))
        with function.when(kind > Kind.TUPLE):
            with function.loop(0, met.get()) as earlier:
                leave_if((distinct + earlier).load().equals(identity))
            (distinct + met.get()).store(identity)
            met.set(met.get() + 1)
        with function.when(kind.equals(Kind.TENSOR)):
            fits = function.call("read_tensor", [table, parameter, value, frame, found, place + count], "i64")
            leave_if(fits.equals(0))
    function.leave(1)


def _define_run(module: Module) -> None:
    """`run(table, weights, frame, list)` gives whether it has filled the rest of the list."""
    function = Function(module, "run", ["ptr"] * 4, "i64")
    table, weights, frame, found = map(words_at, function.parameters)

    def compare(guards: Pointer) -> None:
        with function.when(guards.load().differs(0)):
            leave_if(function.call("check_guards", [guards.of("ptr").load()], "i64").differs(UNCHANGED))

    compare(table + _GUARDS)
    compare(table + (_GUARDS + 1))
    with function.when((entry := (table + _ENTRY).load()).differs(0)):
        compare(weights + _WEIGHT_GUARDS)
        (frame + abi.WEIGHTS).store((weights + _WEIGHT_TABLE).load())
        thread = function.call("PyEval_SaveThread", [], "ptr")
        status = call_at(function, entry, [frame], "i64")
        function.call("PyEval_RestoreThread", [thread])
        leave_if(status.differs(abi.Status.DONE))

    returned, first, end, words = ((table + word).load() for word in range(_RETURNED, _FRAME_WORDS + 1))
    place, adopted = (table + _COUNT).load() * 2, function.stack("ptr", 1)
    with function.loop(first, end) as word:
        leave_if(call_at(function, (table + _WRAP_OUTPUT).load(), [(frame + word).load(), adopted], "i32").differs(0))
        emit_make_resizable(table + _STORAGE_FIELDS, adopted.load())
        _put(found, place + (word - first + 1), adopted.load())
    _put(found, place, sizes := function.call("PyList_New", [returned + (words - end)], "ptr"))
    with function.loop(0, returned + (words - end)) as position:
        word = (position < returned).select(position + abi.HEADER_WORDS, position - returned + end)
        _put(words_at(sizes), position, function.call("PyLong_FromLongLong", [(frame + word).load()], "ptr"))
    function.leave(1)


def _define_enter(module: Module) -> None:
    function = Function(module, "enter", ["ptr", "ptr", "i64"], "i64")
    owner, given = map(words_at, function.parameters[:2])
    table, arena, weights = (
        words_at(function.call("PyLong_AsLongLong", [address.of("ptr").load()], "i64"))
        for address in (owner + TUPLE_ITEMS, given + 2, given + 3)
    )
    frame_words = (table + _FRAME_WORDS).load()
    words = frame_words + (table + _COUNT).load() * 3
    frame = words_at(function.emit(f"alloca i64, {words}", "ptr"))
    function.call("llvm.memset.p0.i64", [frame, function.constant(0, "i8"), words * 8, function.constant(False, "i1")])
    (frame + abi.ARENA).store(arena.address)
    found = function.call("PySequence_List", [(table + _TEMPLATE).of("ptr").load()], "ptr")
    leave_if(found.equals(0))
    fits = function.call("read_arguments", [table, given, frame, found, frame + frame_words], "i64")
    with function.when(fits.differs(0)), function.when(function.call("run", [table, weights, frame, found], "i64") > 0):
        function.leave(found.cast("ptrtoint", "i64"))
    function.call("Py_DecRef", [found])
    leave_if(function.call("PyErr_Occurred", [], "ptr").differs(0))
    module.declare_data("_Py_NoneStruct")
    function.call("Py_IncRef", [none := function.address_of("_Py_NoneStruct")])
    function.leave(none.cast("ptrtoint", "i64"))
