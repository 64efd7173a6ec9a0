"""For the length of a trace, each of the user's functions runs a copy of its code that loads our builtins.

`int`, `float` and `type` are replaced only where they are called, so `dtype=int` still means `int`. No global changes,
and a call on another thread meanwhile gets the same results as ever.
"""

from __future__ import annotations

import builtins
import dis
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

from anyshape.capture.builtins import REPLACEMENTS
from anyshape.system.forking import process_lock

# No program can spell these names, so they are in nobody's way among the builtins.
_HIDDEN_NAMES = {id(original): f"<traced {original.__name__}>" for original in REPLACEMENTS}
vars(builtins).update({_HIDDEN_NAMES[id(original)]: ours for original, ours in REPLACEMENTS.items()})
_CLASSES = {_HIDDEN_NAMES[id(kind)] for kind in (int, float, type)}


class _CopyOf(NamedTuple):
    original: CodeType


def original_code(value: object) -> object:
    """Another thread may be tracing the function that this was read from."""
    if type(value) is CodeType and value.co_consts and isinstance(value.co_consts[-1], _CopyOf):
        return value.co_consts[-1].original
    return value


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


@lru_cache(maxsize=1 << 10)
def _redirected(code: CodeType, identity: int, hidden_names: frozenset[tuple[str, str]]) -> CodeType:
    """`identity` is in the key, since code from two files can be equal."""
    names, instructions, hidden = list(code.co_names), bytearray(code.co_code), dict(hidden_names)
    for step, following in pairwise(dis.get_instructions(code)):
        if step.opname == "LOAD_GLOBAL" and step.argval in hidden and step.arg is not None:
            name = hidden[step.argval]
            # The operand is twice the name's position, plus one if what it loads is about to be called.
            is_called = step.arg & 1 and following.opname != "LOAD_ATTR"
            if (is_called or name not in _CLASSES) and len(names) < 128:
                names += [name] * (name not in names)
                instructions[step.offset + 1] = names.index(name) << 1 | step.arg & 1
    inner = (_redirected(c, id(c), hidden_names) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_code=bytes(instructions), co_names=tuple(names), co_consts=(*inner, _CopyOf(code)))


def _names_in(code: CodeType) -> set[str]:
    return {name for inner in code_objects(code) for name in inner.co_names}


def _hidden_names(function: FunctionType) -> frozenset[tuple[str, str]]:
    scope, names = function.__globals__, _names_in(function.__code__)  # A copy keeps the original's names.
    found = ((name, _HIDDEN_NAMES.get(id(scope.get(name, vars(builtins).get(name))))) for name in names)
    return frozenset((name, hidden) for name, hidden in found if hidden and not name.startswith("<"))


def _size_aware_code(function: FunctionType) -> CodeType:
    code, hidden_names = original_code(function.__code__), _hidden_names(function)
    assert isinstance(code, CodeType)
    sees_builtins = getattr(function, "__builtins__", None) is vars(builtins)
    return _redirected(code, id(code), hidden_names) if hidden_names and sees_builtins else code


@lru_cache(maxsize=1 << 10)
def functions_of_layer(kind: type) -> frozenset[FunctionType]:
    """Of a library's class: the methods, and the library's functions that they name, that use a builtin of ours."""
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
                pending += map(function.__globals__.get, _names_in(function.__code__))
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
