"""The functions and objects written in C that a trace may use. Any other could read or change what no guard sees."""

from __future__ import annotations

import array
import collections
import contextvars
import enum
import re
import threading
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape.call.library import Reading

_IS_HEAP_TYPE = 1 << 9  # This is a bit of `type.__flags__`.
LOCKS = type(threading.Lock()), type(threading.RLock())
CHANGING_METHODS = frozenset({
    "add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "extendleft", "insert",
    "intersection_update", "move_to_end", "pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault",
    "sort", "symmetric_difference_update", "update",
})  # fmt: skip

# These depend only on their arguments, and change nothing but containers, which are compared afterwards.
_PURE_MODULES = frozenset({
    "builtins", "math", "cmath", "_operator", "itertools", "_functools", "_collections", "_heapq", "_bisect", "_struct",
    "_weakref", "_abc", "_json", "_contextvars", "_string", "_sre", "_codecs", "_hashlib", "_statistics", "_typing",
    "binascii", "unicodedata", "zlib", "numpy",
})  # fmt: skip
_PURE_OWNERS: tuple[type, ...] = (
    list, dict, set, collections.deque, bytearray, array.array, memoryview, types.MappingProxyType, property,
    types.GeneratorType, contextvars.ContextVar, contextvars.Context, weakref.ref, BaseException, np.ndarray, np.ufunc,
    type({}.keys()), type({}.items()), type,
)  # fmt: skip
_PURE_FUNCTIONS = frozenset({"sys.intern", "posix.fspath"})
_IMPURE_NAMES = frozenset({
    "print", "input", "open", "exec", "eval", "breakpoint", "dir", "now", "today", "utcnow", "fromfile", "tofile",
    "dump", "_load_from_filelike", "_set_madvise_hugepage", "__subclasses__", "fromtimestamp", "astimezone",
})  # fmt: skip
_GETTERS = frozenset({
    "_thread.get_ident", "_thread.get_native_id", "posix.getpid", "posix.cpu_count", "_abc.get_cache_token",
    "sys.getrecursionlimit",
})  # fmt: skip
_IMMUTABLE = (
    type(None), int, float, complex, str, bytes, tuple, frozenset, range, slice, type(...), type(NotImplemented),
    types.CodeType, types.GenericAlias, types.UnionType, re.Pattern, re.Match, enum.Enum, np.dtype, np.generic,
    types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)  # fmt: skip
_IMMUTABLE_MODULES = frozenset({"datetime", "decimal", "fractions", "pathlib", "typing", "uuid", "_struct"})
# NumPy itself sets a filter that always shows its RankWarning.
_RARE_WARNINGS = (
    DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning, np.exceptions.RankWarning,
)  # fmt: skip
_native_bases: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def is_immutable(kind: type) -> bool:
    is_method = (kind.__module__, kind.__name__) == ("builtins", "instancemethod")  # These are pybind11's descriptors.
    return is_method or issubclass(kind, _IMMUTABLE) or kind.__module__ in _IMMUTABLE_MODULES


def native_base(kind: type) -> type:
    """Returns the nearest base class that is written in C, which is `object` for a class that is wholly Python."""
    if kind not in _native_bases:
        _native_bases[kind] = next(base for base in kind.__mro__ if _is_native(base))
    return _native_bases[kind]


def _is_native(kind: type) -> bool:
    if not kind.__flags__ & _IS_HEAP_TYPE or str(type(kind).__module__).startswith(("pybind11", "nanobind")):
        return True
    slots = (x for x in vars(kind).values() if type(x) in (types.WrapperDescriptorType, types.MethodDescriptorType))
    return any(slot.__objclass__ is kind for slot in slots)


def owner_of(function: Any) -> Any:
    """Returns the object that a built-in function is a method of, or None. pybind11 binds each to its own record."""
    owner = function.__self__
    is_record = type(owner).__name__.startswith(("pybind11_detail", "PyCapsule"))
    return None if is_record or isinstance(owner, types.ModuleType) else owner


def may_change_arguments(function: Any) -> bool:
    if function.__module__ == "_operator":
        return function.__name__ in (
            "setitem",
            "delitem",
            "iadd",
            "iconcat",
            "imul",
            "ior",
            "iand",
            "isub",
            "ixor",
            "call",
        )
    return function.__module__ in ("_heapq", "_bisect", "_collections")


def name_of(function: Any) -> str:
    if (owner := owner_of(function)) is None:
        return f"{function.__module__ or getattr(function.__self__, '__name__', 'builtins')}.{function.__name__}"
    return f"{(owner if isinstance(owner, type) else type(owner)).__name__}.{function.__name__}"


def readings_of_call(function: Any) -> Sequence[Reading] | None:
    """Returns what a call of a built-in function depends on besides its arguments, or None if it is not allowed."""
    owner, name = owner_of(function), function.__name__
    if name in _IMPURE_NAMES:
        return None
    if owner is None:
        if (full_name := name_of(function)) == "_warnings.warn":
            return None if _repeats_warnings() else [Reading("the filters of warnings", _repeats_warnings)]
        if full_name in _GETTERS:
            return [Reading(f"{full_name}()", function)]
        is_pure = full_name.partition(".")[0] in _PURE_MODULES or full_name in _PURE_FUNCTIONS
        return () if is_pure else None
    if isinstance(owner, LOCKS):  # An abandoned trace would leave a lock held that it took outside a `with`.
        return () if name in ("__enter__", "__exit__") else None
    if isinstance(owner, type):
        base = native_base(owner)
        is_pure = str(base.__module__).partition(".")[0] in (*_PURE_MODULES, "collections") or is_immutable(base)
        return () if is_pure or name in vars(type) or name == "__new__" else None
    is_pure = isinstance(owner, _PURE_OWNERS) or is_immutable(type(owner)) or name in vars(object)
    # An iterator that was there before the trace has ended it already.
    is_iterator = hasattr(type(owner), "__next__") and type(owner).__module__ in ("builtins", "itertools")
    return () if is_pure or is_iterator else None


def _repeats_warnings() -> bool:
    """Tells whether a warning would be shown or raised at every call, and not just once."""
    for action, message, category, module, _ in warnings.filters:
        if action in ("always", "all", "error") and category not in _RARE_WARNINGS:
            return True
        if category is Warning and message is None and module is None:
            break
    return False
