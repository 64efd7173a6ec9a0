"""Lets the native trampoline read and make arrays through NumPy's C API, as DLPack's table does for PyTorch."""

from __future__ import annotations

import ctypes
from array import array
from functools import cache

import numpy as np

from anyshape.backends.llvm.ir import Function, Module, Pointer, Variable, leave_if
from anyshape.runtime.c_api import TensorFunctions, linked, words_at
from anyshape.system import cpython
from anyshape.tensor import DType
from anyshape.tensor import dlpack_layout as dlpack

# These are words of a `PyArrayObject`, bytes of a `PyArray_Descr`, flags, and places in the API's table. All are ABI.
DATA, RANK, SHAPE, STRIDES, _, DESCRIPTOR, FLAGS = range(cpython.OBJECT_TYPE + 1, cpython.OBJECT_TYPE + 8)
BYTE_ORDER, TYPE_NUMBER = 8 * (cpython.OBJECT_TYPE + 2) + 2, 8 * (cpython.OBJECT_TYPE + 2) + 4
ALIGNED, WRITEABLE = 0x100, 0x400
API = {"new_array": 94, "set_base": 282}

_kept: list[object] = []  # Arrays call into the library for as long as they live.


@cache
def array_functions() -> TensorFunctions:
    dtypes = [*((own.numpy, own) for own in DType), (np.dtype(np.longlong), DType.int64)]
    table = array("q", [word for kind, own in dtypes for word in (kind.num, dlpack.rank_and_dtype(0, own), id(kind))])
    api = cpython.capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    imports = {name: ctypes.c_int64.from_address(api + 8 * place).value for name, place in API.items()}
    module = Module()
    for name in "dtypes", "ndarray":
        module.declare_data(name)
    _define_view(Function(module, "view", ["ptr", "ptr"], "i32"), len(dtypes))
    _define_wrap(Function(module, "wrap", ["ptr", "ptr"], "i32"), len(dtypes))
    library = linked(module, ["view", "wrap"], imports | {"dtypes": table.buffer_info()[0], "ndarray": id(np.ndarray)})
    _kept.extend([library, table, dtypes])
    return TensorFunctions(library["view"], library["wrap"])


def _define_view(function: Function, dtypes: int) -> None:
    """The strides stay in bytes. It returns 1, with no exception, for an array that must first be converted."""
    given, view = map(words_at, function.parameters)
    descriptor, refused = Pointer((given + DESCRIPTOR).of("ptr").load(), "i8"), function.constant(1, "i32")
    leave_if(((given + FLAGS).load() & ALIGNED).equals(0) | (descriptor + BYTE_ORDER).load().equals(ord(">")), refused)
    number = (descriptor + TYPE_NUMBER).of("i32").load().cast("zext", "i64")
    for own, word in (DATA, dlpack.DATA), (SHAPE, dlpack.SHAPE), (STRIDES, dlpack.STRIDES):
        (view + word).store((given + own).load())
    (view + dlpack.DEVICE).store(dlpack.DEVICE_CPU)
    (view + dlpack.BYTE_OFFSET).store(0)
    with function.loop(0, 3 * dtypes, 3) as at:
        row = words_at(function.address_of("dtypes")) + at
        with function.when(row.load().equals(number)):
            (view + dlpack.RANK_AND_DTYPE).store((row + 1).load() | ((given + RANK).load() & 0xFFFFFFFF))
            function.leave(function.constant(0, "i32"))
    function.leave(refused)


def _define_wrap(function: Function, dtypes: int) -> None:
    """The array's base is a capsule, which frees the program's output."""
    null, failed = function.constant(0, "ptr"), function.constant(-1, "i32")
    release = Function(function.module, "release", ["ptr"])
    release.call("free", [release.call("PyCapsule_GetPointer", [*release.parameters, null], "ptr")])
    block, result = map(words_at, function.parameters)
    base = function.call("PyCapsule_New", [block, null, function.address_of("release")], "ptr")
    leave_if(base.equals(0), failed)
    tensor, descriptor = block + dlpack.TENSOR, Variable(null)
    code = (tensor + dlpack.RANK_AND_DTYPE).load()
    with function.loop(0, 3 * (dtypes - 1), 3) as at:
        row = words_at(function.address_of("dtypes")) + at
        descriptor.set((row + 1).load().equals(code & ~0xFFFFFFFF).select((row + 2).of("ptr").load(), descriptor.get()))
    function.call("Py_IncRef", [descriptor.get()])
    shape, data = ((tensor + word).of("ptr").load() for word in (dlpack.SHAPE, dlpack.DATA))
    kind, flags = function.address_of("ndarray"), function.constant(WRITEABLE, "i32")
    new = function.call(
        "new_array", [kind, descriptor.get(), code.cast("trunc", "i32"), shape, null, data, flags, null], "ptr"
    )
    with function.when(new.equals(0)):
        function.call("Py_DecRef", [base])
        function.leave(failed)
    result.store(new)
    function.leave(function.call("set_base", [new, base], "i32"))
