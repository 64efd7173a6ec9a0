"""All that anyshape assumes about CPython's internals, apart from the bytecode that `dis` shows."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any

from anyshape.system.versions import relying_on

# Offsets within an object, in 64-bit words.
OBJECT_TYPE = object.__basicsize__ // 8 - 1
TUPLE_LENGTH, TUPLE_ITEMS = OBJECT_TYPE + 1, tuple.__basicsize__ // 8
_DICT_VERSION = OBJECT_TYPE + 2

METH_FASTCALL, PY_EQ = 0x80, 2


def _word(value: object, position: int) -> int:
    return ctypes.c_int64.from_address(id(value) + 8 * position).value


def _obstacle() -> str | None:
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32 or sys.byteorder != "little":
        return "it is not a 64-bit, little-endian CPython"
    if not hasattr(os, "register_at_fork"):
        return "it is not on a POSIX system"
    if "t" in sys.abiflags:
        return "it is a free-threaded build, and native code counts on the GIL"
    pair = None, True
    words = [_word(pair, position) for position in (OBJECT_TYPE, TUPLE_LENGTH, TUPLE_ITEMS, TUPLE_ITEMS + 1)]
    return None if words == [id(tuple), 2, *map(id, pair)] else "its objects are laid out in a new way"


def _function(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


with relying_on("Python", sys.version.split()[0]):
    if _found := _obstacle():
        raise ImportError(_found)
    _lock: Any = threading.RLock()
    free_lock_after_fork = type(_lock)._at_fork_reinit

new_capsule = _function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
capsule_name = _function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
capsule_pointer = _function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
new_builtin = _function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def dict_version_word() -> int | None:
    """Returns the offset, in words, of a dict's version tag (PEP 509), or None if there is no reliable one."""
    if sys.version_info >= (3, 13):  # There, setting an instance attribute may not update the tag.
        return None
    mapping = {"key": 0}
    before = _word(mapping, _DICT_VERSION)
    mapping["key"] = 1
    return _DICT_VERSION if _word(mapping, _DICT_VERSION) != before else None
