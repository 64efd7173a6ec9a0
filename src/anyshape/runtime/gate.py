"""A whole call in native code: from Python's arguments, through every comparison and the program, to tensors.

One function serves all traces. A table tells it what each argument must be, and where in the frame it goes.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from anyshape.backends.cpu import abi
from anyshape.backends.cpu.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.cpu.toolchain import Library
from anyshape.runtime import cpython
from anyshape.runtime.cpython import TUPLE_ITEMS, TUPLE_LENGTH, TensorFunctions, call_at, leave_if, words_at
from anyshape.runtime.executable import address_of
from anyshape.runtime.watch import UNCHANGED, Watch, sweep_address
from anyshape.tensor import DType

_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Kind(IntEnum):
    CONSTANT = 0
    INTEGER = 1
    FLOAT = 2
    TENSOR = 3


class Parameter(NamedTuple):
    """What one argument must be. Each field is a word."""

    kind: Kind
    keyword: int  # The address of the string, or zero.
    expected: int  # The address of a constant, and otherwise that of the type.
    symbol: int = 0  # The word of the frame for a number, or for a tensor's first size.
    address: int = 0  # The word for a tensor's address.
    rank_and_dtype: int = 0
    needs_grad: int = 0  # The address of a bool.


class TensorAccess(NamedTuple):
    """How to read and make one library's tensors. Its callables say what DLPack does not."""

    functions: TensorFunctions
    needs_grad: Callable[[Any], bool]
    negates: Callable[[Any], bool]
    dense: Callable[[Any], Any]


_POSITIONAL, _COUNT, _LARGEST, _SYMBOLS, _FIRST_OUTPUT, _END_OF_OUTPUTS, _FRAME_WORDS, _ENTRY = range(8)
_VIEW, _ADOPT, _NEEDS_GRAD, _NEGATES, _DENSE, _WATCHES = range(8, 14)
_PARAMETERS = _WATCHES + 2
_WEIGHT_WATCH, _WEIGHT_TABLE, _WEIGHT_SAMPLES = range(3)
_WIDTH = len(Parameter._fields)


def rank_and_dtype(rank: int, dtype: DType) -> int:
    return rank | abi.dlpack_type_code(dtype) << 32 | 8 * dtype.itemsize << 40 | 1 << 48


def gate(
    parameters: Sequence[Parameter],
    largest_integer: int,
    frame: tuple[int, slice, int],
    entry: int,
    access: TensorAccess,
    watches: tuple[Watch, Watch],
) -> Callable[[tuple[Any, ...], dict[str, Any], int, int], tuple[Any, ...] | None]:
    """`enter(args, kwargs, the arena's address, the weights' summary)` gives the symbols' values and the outputs.

    It gives None if anything at all is amiss. `frame` is its count of symbols, its outputs and its length.
    The caller keeps alive all that is named by an address.
    """
    symbols, outputs, words = frame
    positional = sum(not parameter.keyword for parameter in parameters)
    table = array(
        "q", [positional, len(parameters), largest_integer, symbols, outputs.start, outputs.stop, words, entry]
    )
    table.extend([*access.functions, *map(id, access[1:]), *(watch.address for watch in watches)])
    table.extend(word for parameter in parameters for word in parameter)
    return _new_builtin(address_of(_definition()[0]), (address_of(table), table, access, watches), None)


@cache
def _definition() -> tuple[array[int], Library, object]:
    """A `PyMethodDef`, and what it points to."""
    module = Module()
    _define_tensor_reader(module)
    _define_argument_reader(module)
    _define_run(module)
    _define_enter(module)
    library, name = cpython.linked(module, ["enter"], {"sweep": sweep_address()}), ctypes.create_string_buffer(b"enter")
    return array("q", [ctypes.addressof(name), library["enter"], _METH_FASTCALL, 0]), library, name


def _ask(function: Function, callable_: Pointer, argument: Value) -> Value:
    """A new reference. The function gives zero if the call raises."""
    answer = function.call("PyObject_CallOneArg", [callable_.of("ptr").load(), argument], "ptr")
    leave_if(answer.equals(0))
    return answer


def _ask_bool(function: Function, callable_: Pointer, argument: Value) -> Value:
    function.call("Py_DecRef", [answer := _ask(function, callable_, argument)])
    return answer.cast("ptrtoint", "i64")


def _define_tensor_reader(module: Module) -> None:
    """`read_tensor(table, parameter, tensor, frame, where to leave a copy)` gives whether it fits."""
    function = Function(module, "read_tensor", ["ptr"] * 5, "i64")
    table, parameter, _, frame, copy = map(words_at, function.parameters)
    tensor, view = function.parameters[2], function.stack("i64", cpython.TENSOR_WORDS)
    fields = {name: (parameter + word).load() for word, name in enumerate(Parameter._fields)}
    leave_if(call_at(function, (table + _VIEW).load(), [tensor, view], "i32").differs(0))
    leave_if(((view + cpython.DEVICE).load() & 0xFFFFFFFF).differs(abi.DLPACK_CPU))
    leave_if((view + cpython.RANK_AND_DTYPE).load().differs(fields["rank_and_dtype"]))
    leave_if(_ask_bool(function, table + _NEEDS_GRAD, tensor).differs(fields["needs_grad"]))
    is_false = function.address_of("_Py_FalseStruct").cast("ptrtoint", "i64")
    is_dense = Variable(_ask_bool(function, table + _NEGATES, tensor).equals(is_false))
    module.declare_data("_Py_FalseStruct")

    rank, elements = fields["rank_and_dtype"] & 0xFFFFFFFF, Variable(function.integer(1))
    with function.loop(0, rank) as from_the_end:
        axis = rank - from_the_end - 1
        size, stride = ((words_at((view + word).load()) + axis).load() for word in (cpython.SHAPE, cpython.STRIDES))
        (frame + (fields["symbol"] + axis)).store(size)
        is_dense.set(is_dense.get() & (size.equals(1) | stride.equals(elements.get())))
        elements.set(elements.get() * size)
    with function.when(~is_dense.get() & elements.get().differs(0)):
        copy.store(dense := _ask(function, table + _DENSE, tensor))
        leave_if(call_at(function, (table + _VIEW).load(), [dense, view], "i32").differs(0))
    leave_if((view + cpython.DATA).load().equals(0) & elements.get().differs(0))
    (frame + fields["address"]).store((view + cpython.DATA).load() + (view + cpython.BYTE_OFFSET).load())
    function.leave(1)


def _define_argument_reader(module: Module) -> None:
    """`read_arguments(table, args, kwargs, frame, two words for each parameter)` gives whether they fit."""
    function = Function(module, "read_arguments", ["ptr"] * 5, "i64")
    table, args, kwargs, frame, copies = map(words_at, function.parameters)
    positional, count = (table + _POSITIONAL).load(), (table + _COUNT).load()
    leave_if((args + TUPLE_LENGTH).load().differs(positional))
    leave_if(function.call("PyDict_Size", [kwargs], "i64").differs(count - positional))
    cursor, tensors = function.stack("i64", 3), copies + count
    cursor.store(0)
    with function.loop(0, count) as position:
        parameter = table + (position * _WIDTH + _PARAMETERS)
        kind, keyword, expected, symbol = ((parameter + word).load() for word in range(4))
        with function.when(position < positional):
            (cursor + 2).store((args + (position + TUPLE_ITEMS)).load())
        with function.when(keyword.differs(0)):
            function.call("PyDict_Next", [kwargs, cursor, cursor + 1, cursor + 2], "i32")
            leave_if((cursor + 1).load().differs(keyword))
        given = (cursor + 2).load()
        value = words_at(given)
        leave_if(kind.equals(Kind.CONSTANT).select(given, (value + cpython.OBJECT_TYPE).load()).differs(expected))
        with function.when(kind.equals(Kind.INTEGER)):
            number, largest = function.call("PyLong_AsLongLong", [value], "i64"), (table + _LARGEST).load()
            leave_if((number > largest) | (number + largest < 0))
            leave_if(function.call("PyErr_Occurred", [], "ptr").differs(0))
            (frame + symbol).store(number)
        with function.when(kind.equals(Kind.FLOAT)):
            (frame + symbol).store(function.call("PyFloat_AsDouble", [value], "double"))
        with function.when(kind.equals(Kind.TENSOR)):
            with function.loop(0, position) as earlier:  # The trace saw different tensors.
                leave_if((tensors + earlier).load().equals(given))
            (tensors + position).store(given)
            leave_if(function.call("read_tensor", [table, parameter, value, frame, copies + position], "i64").equals(0))
    function.leave(1)


def _define_run(module: Module) -> None:
    """`run(table, weights, frame)` gives the address of the tuple, or zero."""
    function = Function(module, "run", ["ptr"] * 3, "i64")
    table, weights, frame = map(words_at, function.parameters)
    for watch in table + _WATCHES, table + (_WATCHES + 1), weights + _WEIGHT_WATCH:
        leave_if(function.call("sweep", [watch.of("ptr").load()], "i64").differs(UNCHANGED))
    (frame + abi.WEIGHTS).store((weights + _WEIGHT_TABLE).load())
    (frame + abi.SAMPLES).store((weights + _WEIGHT_SAMPLES).load())
    thread = function.call("PyEval_SaveThread", [], "ptr")
    status = call_at(function, (table + _ENTRY).load(), [frame], "i64")
    function.call("PyEval_RestoreThread", [thread])
    leave_if(status.differs(abi.Status.DONE))

    symbols, first, end, words = ((table + word).load() for word in range(_SYMBOLS, _FRAME_WORDS + 1))
    result = function.call("PyTuple_New", [end - first + 1], "ptr")
    sizes = function.call("PyTuple_New", [symbols + (words - end)], "ptr")
    leave_if(result.equals(0) | sizes.equals(0))
    items = words_at(result) + TUPLE_ITEMS
    items.store(sizes)
    is_whole = Variable(function.constant(True, "i1"))
    with function.loop(0, symbols + (words - end)) as position:
        word = (position < symbols).select(position + abi.HEADER_WORDS, position - symbols + end)
        size = function.call("PyLong_FromLongLong", [(frame + word).load()], "ptr")
        (words_at(sizes) + (position + TUPLE_ITEMS)).store(size)
        is_whole.set(is_whole.get() & size.differs(0))
    with function.loop(first, end) as word:
        adopted = call_at(function, (table + _ADOPT).load(), [(frame + word).load(), items + (word - first + 1)], "i32")
        is_whole.set(is_whole.get() & adopted.equals(0))
    with function.when(~is_whole.get()):
        function.call("Py_DecRef", [result])
        function.leave(0)
    function.leave(result.cast("ptrtoint", "i64"))


def _define_enter(module: Module) -> None:
    function = Function(module, "enter", ["ptr", "ptr", "i64"], "i64")
    owner, arguments = map(words_at, function.parameters[:2])
    args, kwargs, *addresses = ((arguments + position).of("ptr").load() for position in range(4))
    table, arena, weights = (
        words_at(function.call("PyLong_AsLongLong", [address], "i64"))
        for address in ((owner + TUPLE_ITEMS).of("ptr").load(), *addresses)
    )
    count, frame_words = (table + _COUNT).load(), (table + _FRAME_WORDS).load()
    words = frame_words + count * 2
    frame = words_at(function.emit(f"alloca i64, {words}", "ptr"))
    function.call("llvm.memset.p0.i64", [frame, function.constant(0, "i8"), words * 8, function.constant(False, "i1")])
    (frame + abi.ARENA).store(arena.address)
    copies, result = frame + frame_words, Variable(function.integer(0))
    with function.when(function.call("read_arguments", [table, args, kwargs, frame, copies], "i64").differs(0)):
        result.set(function.call("run", [table, weights, frame], "i64"))
    with function.loop(0, count) as position:
        function.call("Py_DecRef", [(copies + position).of("ptr").load()])
    with function.when(result.get().differs(0) | function.call("PyErr_Occurred", [], "ptr").differs(0)):
        function.leave(result.get())
    module.declare_data("_Py_NoneStruct")
    function.call("Py_IncRef", [none := function.address_of("_Py_NoneStruct")])
    function.leave(none.cast("ptrtoint", "i64"))
