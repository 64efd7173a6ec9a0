"""For the length of a trace, each function that it reaches runs a copy of its code that loads our builtins.

`int`, `float` and `type` are replaced only where they are called, so `dtype=int` still means `int`. No global is
changed, and a call on another thread meanwhile gets the usual results.
"""

from __future__ import annotations

import builtins
from collections import Counter
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, cast
from weakref import WeakSet

from anyshape.capture.builtins import HIDDEN_CLASSES, HIDDEN_NAMES, REFLECTION
from anyshape.capture.origins import Origin, origin_of
from anyshape.introspect.rewriting import Renames, names_in, original_code, renamed
from anyshape.system.forking import process_lock

_users: Counter[FunctionType] = Counter()
_unreachable: WeakSet[FunctionType] = WeakSet()
_lock = process_lock()


@lru_cache(maxsize=1 << 12)
def _names_in(code: CodeType, identity: int) -> set[str]:
    return names_in(code)


def hidden_names(function: FunctionType) -> Renames:
    """Returns the globals to redirect. A library that is written for symbolic sizes keeps the builtins for numbers."""
    scope, code, fallback = function.__globals__, original_code(function.__code__), vars(builtins)
    origin = origin_of(scope.get("__name__"))
    if origin not in (Origin.USER, Origin.LIBRARY, Origin.STANDARD):
        return frozenset()
    found = ((name, id(scope.get(name, fallback.get(name)))) for name in _names_in(code, id(code)))
    wanted = HIDDEN_NAMES if origin is Origin.USER else REFLECTION
    return frozenset((name, HIDDEN_NAMES[identity]) for name, identity in found if identity in wanted)


def redirect_from_the_start(function: FunctionType) -> bool:
    """Remembers a function that code can call without naming it. Returns whether that is news."""
    with _lock:
        is_new = function not in _unreachable
        _unreachable.add(function)
    return is_new


class Redirection:
    """The functions that one trace has redirected. Leaving its `with` gives them their own code back."""

    def __init__(self) -> None:
        self._functions: set[FunctionType] = set()

    def add(self, function: FunctionType) -> None:
        if function in self._functions or not (renames := hidden_names(function)):
            return
        with _lock:
            code = function.__code__
            if function not in _users:
                if original_code(code) is not code or cast(Any, function).__builtins__ is not vars(builtins):
                    return  # It is patched, was made by a redirected function, or cannot see our builtins.
                function.__code__ = renamed(code, id(code), renames, frozenset(HIDDEN_CLASSES))
            _users[function] += 1
            self._functions.add(function)

    def __enter__(self) -> Redirection:
        with _lock:
            for function in list(_unreachable):
                self.add(function)
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            for function in self._functions:
                _users[function] -= 1
                if not _users[function]:
                    del _users[function]
                    function.__code__ = original_code(function.__code__)
