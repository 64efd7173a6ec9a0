"""Working memory. A call takes an arena from the pool and gives it back, so calls on many threads never share one."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from contextlib import suppress
from itertools import count

_LARGE = 64 << 20
_PERIOD = 100  # Calls.

_free = ctypes.CDLL(None).free
_free.argtypes = [ctypes.c_void_p]
_free.restype = None


class Arena:
    """An arena holds an address and a size for each of its parts. Generated code grows each part as needed."""

    def __init__(self) -> None:
        self._words = words = array("q")
        self.parts = self.address = 0
        self._known_small = array("q")  # Its words, when they were last found to add up to little.
        # At exit a daemon thread may still be running in it.
        weakref.finalize(self, lambda: list(map(_free, words[::2]))).atexit = False

    def extend(self, parts: int) -> None:
        self._words.extend([0, 0] * (parts - self.parts))
        self.parts, self.address = parts, self._words.buffer_info()[0]

    @property
    def size(self) -> int:
        return sum(self._words[1::2])

    def is_small(self) -> bool:
        if small := self.size <= _LARGE:
            self._known_small = self._words[:]
        return small


class ArenaPool:
    """All programs share one pool of arenas, which is freed with the last of them."""

    _shared: weakref.ref[ArenaPool] | None = None

    def __init__(self) -> None:
        self.idle: list[Arena] = []
        self._calls = count(1)
        self._last_freed = -2 * _PERIOD  # The call at which a large arena was last freed.

    @classmethod
    def shared(cls) -> ArenaPool:
        pool = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(pool)
        return pool

    def take(self, parts: int) -> Arena:
        try:
            arena = self.idle.pop()
        except IndexError:
            arena = Arena()
        if arena.parts < parts:
            arena.extend(parts)
        return arena

    def give_back(self, arena: Arena) -> None:
        """A large arena is freed at once, unless large calls keep coming. Then it is freed once in each period."""
        call = next(self._calls)
        # Adding up the arena's size would be a tenth of a tiny call.
        if arena._words == arena._known_small or arena.is_small() or call - self._last_freed < 2 * _PERIOD:
            self.idle.append(arena)
        else:
            self._last_freed = call
        if not call % _PERIOD:
            for large in [one for one in self.idle if not one.is_small()]:
                with suppress(ValueError):  # Another thread has taken it.
                    self.idle.remove(large)
                    self._last_freed = call
