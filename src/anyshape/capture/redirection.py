"""For the length of a trace, each of the user's functions runs a copy of its code that loads our builtins.

`int`, `float` and `type` are replaced only where they are called, so `dtype=int` still means `int`. No global is
changed, and a call on another thread meanwhile gets the usual results.
"""

from __future__ import annotations

import builtins
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType

from anyshape.capture.builtins import HIDDEN_CLASSES, HIDDEN_NAMES
from anyshape.introspect.rewriting import Renames, names_in, original_code, renamed
from anyshape.system.forking import process_lock


def _hidden_names(function: FunctionType) -> Renames:
    scope, names = function.__globals__, names_in(function.__code__)  # A copy keeps the original's names.
    found = ((name, HIDDEN_NAMES.get(id(scope.get(name, vars(builtins).get(name))))) for name in names)
    return frozenset((name, hidden) for name, hidden in found if hidden and not name.startswith("<"))


def _size_aware_code(function: FunctionType) -> CodeType:
    code, hidden_names = original_code(function.__code__), _hidden_names(function)
    assert isinstance(code, CodeType)
    sees_builtins = getattr(function, "__builtins__", None) is vars(builtins)
    return renamed(code, id(code), hidden_names, frozenset(HIDDEN_CLASSES)) if hidden_names and sees_builtins else code


@lru_cache(maxsize=1 << 10)
def functions_of_layer(kind: type) -> frozenset[FunctionType]:
    """Returns those methods of a library's class, and library functions that they name, that use a patched builtin."""
    library = kind.__module__.partition(".")[0]
    bases = (base for base in kind.__mro__ if base.__module__ == kind.__module__)
    pending = [getattr(member, "__func__", member) for base in bases for member in vars(base).values()]
    seen: set[FunctionType] = set()
    while pending:
        function = pending.pop()
        if type(function) is FunctionType and function not in seen and str(function.__module__).startswith(library):
            seen.add(function)
            pending.append(getattr(function, "__wrapped__", None))
            if function.__globals__.get("__name__") == kind.__module__ and function.__name__ != "__init__":
                pending += map(function.__globals__.get, names_in(function.__code__))
    return frozenset(function for function in seen if function.__name__ != "__init__" and _hidden_names(function))


_users: Counter[FunctionType] = Counter()
_lock = process_lock()


@contextmanager
def size_aware_builtins(functions: Iterable[FunctionType]) -> Iterator[None]:
    functions = list(functions)
    with _lock:
        for function in functions:
            _users[function] += 1
            function.__code__ = _size_aware_code(function)
    try:
        yield
    finally:
        with _lock:
            for function in functions:
                _users[function] -= 1
                if not _users[function]:
                    del _users[function]
                    function.__code__ = original_code(function.__code__)  # type: ignore[assignment]
