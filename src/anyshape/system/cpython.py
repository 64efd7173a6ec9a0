"""All that anyshape assumes about CPython's internals, apart from the bytecode that `dis` shows."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial, wraps
from itertools import accumulate, chain, pairwise, repeat, takewhile
from operator import call
from types import CellType, FrameType, FunctionType
from typing import Any, TypeVar, cast

from anyshape.system.versions import relying_on

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Offsets within an object, in 64-bit words.
OBJECT_TYPE = object.__basicsize__ // 8 - 1
TUPLE_LENGTH, TUPLE_ITEMS = OBJECT_TYPE + 1, tuple.__basicsize__ // 8
_DICT_VERSION = OBJECT_TYPE + 2

METH_FASTCALL, PY_EQ = 0x80, 2
_HAS_MANAGED_DICT = 1 << 4  # This is a bit of `type.__flags__`.
_IS_FINALIZED = 1  # This is a bit of the collector's last word before an object.
_IS_OPTIMIZED = 1  # This is a bit of `co_flags`.
_THREAD_STATE_WORDS = 20  # The profile hook's address is among this many.


def _word_at(address: int, position: int) -> int:
    return ctypes.c_int64.from_address(address + 8 * position).value


def _word(value: object, position: int) -> int:
    return _word_at(id(value), position)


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
_release = _function("Py_DecRef", None, ctypes.py_object)
new_builtin = _function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def dict_version_word() -> int | None:
    """Returns the offset, in words, of a dict's version tag (PEP 509), or None if there is no reliable one."""
    if sys.version_info >= (3, 13):  # There, setting an instance attribute may not update the tag.
        return None
    mapping = {"key": 0}
    before = _word(mapping, _DICT_VERSION)
    mapping["key"] = 1
    return _DICT_VERSION if _word(mapping, _DICT_VERSION) != before else None


def _position_of(value: object, address: int, positions: Iterable[int]) -> int:
    return next(at for at in positions if _word_at(address, at) == id(value))


def _field(owner: object, value: object) -> int:
    return _position_of(value, id(owner), range(type(owner).__basicsize__ // 8))


def _sample(positional: object = None, *, keyword: object = None) -> tuple[int, int]:
    """Returns where a frame object keeps its interpreter frame, and where that keeps the running function."""
    frame = sys._getframe()
    data = OBJECT_TYPE + 2  # It follows `f_back`.
    return data, _position_of(_sample, _word(frame, data), range(4))


with relying_on("Python", sys.version.split()[0]):
    _FRAME_DATA, _FRAME_FUNCTION = _sample()
    FUNCTION_FIELDS = {x: _field(_sample, getattr(_sample, x)) for x in ("__code__", "__defaults__", "__kwdefaults__")}
    _named: Any = FunctionType(_sample.__code__, {}, "name"), type("name", (), {"__qualname__": "outer.name"})
    FUNCTION_NAMES = {x: _field(_named[0], getattr(_named[0], x)) for x in ("__name__", "__qualname__")}
    CLASS_FIELDS = {x: _field(_named[1], getattr(_named[1], x)) for x in ("__name__", "__qualname__", "__bases__")}
    FUNCTION_CLOSURE = _field(_closing := (lambda value: lambda: value)(None), _closing.__closure__)
    CELL_CONTENTS = _field(CellType(_sample), _sample)
    REFERENT = _field(weakref.ref(_sample), _sample)
    _CALLBACK = _field(weakref.ref(_sample, id), id)


def function_of(frame: FrameType) -> FunctionType:
    """Returns the function that a live frame is running, which Python itself does not tell."""
    pointer: Any = ctypes.py_object.from_address(_word(frame, _FRAME_DATA) + 8 * _FRAME_FUNCTION)
    return pointer.value


def dict_field(owner: object, namespace: dict[str, Any]) -> int | None:
    """Returns the offset, in words, at which an instance keeps the address of its `__dict__`, if that is known."""
    kind = type(owner)
    position = -3 if kind.__flags__ & _HAS_MANAGED_DICT else max(kind.__dictoffset__, 0) // 8
    return position if _word(owner, position) == id(namespace) else None


def skip_finalizer(value: object) -> None:
    """Marks an object as already finalized, so that its `__del__` will not run."""
    if gc.is_tracked(value) and not gc.is_finalized(value):
        ctypes.c_int64.from_address(id(value) - 8).value |= _IS_FINALIZED


def callback_of(reference: Any) -> Any:
    """Returns the callback of a weak reference or a weak proxy, or None."""
    address = _word(reference, _CALLBACK)
    return ctypes.py_object.from_address(id(reference) + 8 * _CALLBACK).value if address else None


def skip_callback(reference: Any) -> None:
    """Takes a weak reference's callback away."""
    if (callback := callback_of(reference)) is not None:
        ctypes.c_int64.from_address(id(reference) + 8 * _CALLBACK).value = 0
        _release(callback)


def dict_of_class(kind: type) -> dict[str, Any]:
    """Returns the dict behind a class's read-only `__dict__`."""
    return gc.get_referents(type.__getattribute__(kind, "__dict__"))[0]


def contents_of_cache(wrapper: Any) -> tuple[dict[Any, Any], list[Any]]:
    """Returns the table of a `functools.lru_cache`, and the results in it. A bounded one's table holds only links."""
    parts = gc.get_referents(wrapper)
    table = [part for part in parts if type(part) is dict and part is not vars(wrapper)][-1]
    if wrapper.cache_info().maxsize is None:
        return table, list(table.values())
    keys = set(map(id, table))
    return table, [result for key, result in pairwise(parts) if id(key) in keys]


_thread_state = _function("PyThreadState_Get", ctypes.c_void_p)
_enter_tracing = _function("PyThreadState_EnterTracing", None, ctypes.c_void_p)
_leave_tracing = _function("PyThreadState_LeaveTracing", None, ctypes.c_void_p)
_set_profile = _function("PyEval_SetProfile", None, ctypes.c_void_p, ctypes.c_void_p)
_set_trace = _function("PyEval_SetTrace", None, ctypes.c_void_p, ctypes.c_void_p)
enter_context = _function("PyContext_Enter", ctypes.c_int, ctypes.py_object)
exit_context = _function("PyContext_Exit", ctypes.c_int, ctypes.py_object)


def without_events(function: F) -> F:
    """Decorates a function so that no profile hook hears of what it does, which also lets it run at full speed."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _enter_tracing(state := _thread_state())
        try:
            return function(*args, **kwargs)
        finally:
            _leave_tracing(state)

    return cast(F, call)


def with_events(function: Callable[[], T]) -> T:
    """Calls a function with the profile hook on, even from inside `without_events` or a debugger's prompt."""

    def call() -> T:
        _enter_tracing(state := _thread_state())
        _leave_tracing(state)  # This makes Python 3.11 look at its hooks again.
        return function()

    return sys.call_tracing(call, ())


def with_hooks(address: int, for_profile: object, for_trace: object, function: Callable[[], T]) -> T:
    """Calls a function under a native hook, which is given each of the two arguments for its kind of event.

    The thread gets its own profiler back afterwards. A debugger or a coverage tool keeps the trace events throughout.
    """

    def call() -> T:
        words = (ctypes.c_int64 * _THREAD_STATE_WORDS).from_address(_thread_state())
        before, previous = list(words), sys.getprofile()
        _set_profile(address, id(for_profile))
        if is_free := sys.gettrace() is None:
            _set_trace(address, id(for_trace))
        try:
            return function()
        finally:
            if is_free and sys.gettrace() is for_trace:
                _set_trace(None, None)
            now = list(words)
            if address in now:  # Or else the code has started a profiler of its own.
                _set_profile(before[now.index(address)], None if previous is None else id(previous))

    return sys.call_tracing(call, ())


def trace_this_thread(address: int, argument: object) -> None:
    """Sets a native trace hook, or removes it if the argument is None."""
    _set_trace(*_hook(address, argument))


def trace_other_threads(address: int, argument: object) -> None:
    """Does that for every other thread. This one must have no trace hook, or one at the same address."""
    own, hook, pointer = sys.gettrace(), _hook(address, argument), ctypes.c_void_p
    if sys.version_info >= (3, 12):
        _function("PyEval_SetTraceAllThreads", None, pointer, pointer)(*hook)
    else:
        # No bytecode runs during this walk, so no thread can end in the middle of it.
        interpreter = _function("PyInterpreterState_Get", pointer)()
        first = map(_function("PyInterpreterState_ThreadHead", pointer, pointer), [interpreter])
        states = accumulate(chain(first, repeat(None)), _function("PyThreadState_Next", pointer, pointer, pointer))
        set_trace = _function("_PyEval_SetTrace", ctypes.c_int, pointer, pointer, pointer)
        list(map(set_trace, takewhile(bool, states), *map(repeat, hook)))
    trace_this_thread(address, own)


def _hook(address: int, argument: object) -> tuple[int | None, int | None]:
    return (None, None) if argument is None else (address, id(argument))


def trace_instructions(frame: FrameType, is_on: bool = True) -> None:
    """Makes the trace hook of a frame's thread hear of each of its instructions."""
    if frame.f_trace in (None, _ignore_event):  # From Python 3.13 on, only a frame that has one gives those events.
        frame.f_trace, frame.f_trace_opcodes = _ignore_event if is_on else None, is_on


def _ignore_event(*_: object) -> None:
    pass


def ids_in(frame: FrameType) -> list[int]:
    """Returns the ids of a function's variables. Before Python 3.13 the frame would keep a copy of them alive."""
    if not frame.f_code.co_flags & _IS_OPTIMIZED:
        return []
    found = list(map(id, list((variables := frame.f_locals).values())))
    if type(variables) is dict and sys.getrefcount(variables) <= 3 and frame.f_trace in (None, _ignore_event):
        # A hook in Python that is running for the frame would copy the empty dict back to the variables, unless they
        # have been copied back since they were read. No bytecode runs between these steps, so no other thread does.
        copy_back = _function("PyFrame_LocalsToFast", None, ctypes.py_object, ctypes.c_int)
        steps: list[Any] = [partial(getattr, frame, "f_locals"), partial(copy_back, frame, 0), variables.clear]
        list(map(call, steps))
    return found


def has_own_hook(frame: FrameType) -> bool:
    """Tells whether a frame shows that its thread is under a debugger or in `with_hooks`."""
    return frame.f_trace not in (None, _ignore_event) or frame.f_code is with_hooks.__code__


compare_memory = ctypes.CDLL(None).memcmp
compare_memory.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
