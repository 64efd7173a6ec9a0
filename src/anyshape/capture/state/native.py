"""Guard sources for state that C code keeps: the bytes of an array, a setting, or the entries of a cache."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from anyshape.call.library import Reading
from anyshape.capture.state.sources import ANYTHING, Source
from anyshape.introspect.observation import RunEagerly
from anyshape.runtime.guard_table import GuardTable
from anyshape.system import cpython


class Memory(Source):
    """The bytes of an array or another buffer. NumPy counts no writes, so they are compared at each call."""

    can_be_replayed = False

    def __init__(self, owner: Any, path: str) -> None:
        self._owner, self.identity, self.path, self.contents = owner, id(owner), path, []
        self._copy: Any = owner.copy(order="K") if isinstance(owner, np.ndarray) else bytes(memoryview(owner))
        self._is_writeable = isinstance(owner, np.ndarray) and owner.flags.writeable

    def read(self) -> list[Any]:
        return [] if self._is_unchanged() else [False]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.same(True, self._is_unchanged)

    def _is_unchanged(self) -> bool:
        owner, copy = self._owner, self._copy
        if isinstance(copy, bytes):
            return bytes(memoryview(owner)) == copy
        if owner.shape != copy.shape or owner.dtype != copy.dtype or owner.flags.writeable != self._is_writeable:
            return False
        if owner.strides == copy.strides:
            return not cpython.compare_memory(owner.ctypes.data, copy.ctypes.data, owner.nbytes)
        return np.asarray(owner).tobytes() == np.asarray(copy).tobytes()

    def restore(self) -> None:
        owner, copy = self._owner, self._copy
        if isinstance(owner, np.ndarray):
            owner.shape = copy.shape
            with suppress(ValueError):  # Memory that cannot be made writeable has not been written to.
                owner.flags.writeable = True
                owner[...] = copy
            owner.flags.writeable = self._is_writeable
        elif hasattr(owner, "extend"):  # Its length may have changed too.
            del owner[:]
            getattr(owner, "frombytes", owner.extend)(copy)
        else:
            memoryview(owner).cast("B")[:] = copy

    def describe_change(self) -> str:
        is_array = isinstance(self._owner, np.ndarray)
        return "a NumPy array that the code reads has been written to" if is_array else super().describe_change()


class Computed(Source):
    """State that only a function can tell, such as a setting of PyTorch's."""

    can_be_replayed = False

    def __init__(self, reading: Reading) -> None:
        """It is read only if it may have to be put back. Its guard is for its value when the trace has ended."""
        self.reading, self.identity, self.path = reading, reading.identity, reading.name
        self.contents = self.read() if reading.write else []

    def read(self) -> list[Any]:
        return [self.reading.read(*self.reading.arguments)]

    def has_changed(self) -> bool:
        return self.read() != self.contents

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.equal(contents[0], self.reading.read, *self.reading.arguments)

    def write(self, contents: Sequence[Any]) -> None:
        if self.reading.write:
            self.reading.write(contents[0])

    def describe_change(self) -> str:
        return f"{self.path} has changed"


def state_of_generator(generator: Any, path: str) -> Reading:
    bits = getattr(generator, "bit_generator", generator)
    return Reading(
        f"the state of NumPy's generator `{path}`",
        lambda own: pickle.dumps(own.__getstate__()),
        (bits,),
        lambda state: bits.__setstate__(pickle.loads(state)),
    )


class HandledException(Source):
    """Whether the caller is inside an `except` clause, which `sys.exc_info` tells the code."""

    def __init__(self, is_in_handler: bool) -> None:
        self.identity, self.path, self.contents = HandledException, "sys.exception()", [is_in_handler]

    def read(self) -> list[Any]:
        return [sys.exception() is not None]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        super().add_guards(guards, contents) if contents[0] else guards.same(None, sys.exception)

    def describe_change(self) -> str:
        return "its caller has started or stopped handling an exception"


@lru_cache(maxsize=8)
def _reported_errors(settings: object) -> tuple[str, ...]:
    return tuple(name for name, action in np.geterr().items() if action not in ("ignore", "warn"))


# Each item names the floating-point errors that NumPy now raises or reports. Taking one usually runs no Python.
_REPORTED_ERRORS = map(_reported_errors, iter(sys.modules["numpy._core.umath"]._extobj_contextvar.get, None))
NUMPY_ERRORS = Reading("the setting of `numpy.seterr`", next, (_REPORTED_ERRORS,))


def refuse_numpy_errors() -> None:
    """A program does not notice floating-point errors."""
    if errors := next(_REPORTED_ERRORS):
        raise RunEagerly(f"NumPy is set to report floating-point errors ({', '.join(errors)})")


def decimal_context() -> Reading:
    return Reading("the context of `decimal`", _read_decimal_context, (), _write_decimal_flags)


def _read_decimal_context() -> tuple[str, dict[Any, bool]]:
    context = sys.modules["decimal"].getcontext()
    return repr(context), dict(context.flags)


def _write_decimal_flags(state: tuple[str, dict[Any, bool]]) -> None:
    sys.modules["decimal"].getcontext().flags = state[1]


class Cached(Source):
    """The entries that a `functools.lru_cache` had when the trace ended. It may gain others."""

    def __init__(self, wrapper: object, path: str) -> None:
        self._table = cpython.contents_of_cache(wrapper)[0]
        self._entries = list(self._table.values())
        super().__init__(id(wrapper), path)

    def read(self) -> list[Any]:
        return [set(map(id, self._table.values())).issuperset(map(id, self._entries))]

    def add_guards(self, guards: GuardTable, contents: list[Any]) -> None:
        guards.same_dict(self._table, list(chain.from_iterable(self._table.items())), ANYTHING)

    def describe_change(self) -> str:
        return f"the cache of `{self.path}` has lost an entry"
