"""Working memory. A call takes an arena from the pool and gives it back, so calls on many threads never share one."""

from __future__ import annotations

import ctypes
import weakref

_free = ctypes.CDLL(None).free
_free.argtypes = [ctypes.c_void_p]
_free.restype = None


class Arena:
    """Two words, the memory's address and its size. Generated code grows it."""

    def __init__(self) -> None:
        self._words = words = (ctypes.c_int64 * 2)()
        self.address = ctypes.addressof(words)
        # At exit a daemon thread may still be running in it.
        weakref.finalize(self, lambda: _free(words[0])).atexit = False

    @property
    def size(self) -> int:
        return self._words[1]


class ArenaPool:
    """All programs share one. It is freed with the last of them."""

    _shared: weakref.ref[ArenaPool] | None = None

    def __init__(self) -> None:
        self.idle: list[Arena] = []

    @classmethod
    def shared(cls) -> ArenaPool:
        pool = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(pool)
        return pool

    def take(self) -> Arena:
        try:
            return self.idle.pop()
        except IndexError:
            return Arena()
