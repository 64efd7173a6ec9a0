"""Builtins that understand symbolic sizes, put in the globals of the user's code for the length of a trace.

Python's own would fix a size (`len`, `min`, `max`) or give a wrong answer (`isinstance(size, int)`).
These pass everything else through, so code that runs on another thread meanwhile is not affected.
"""

from __future__ import annotations

import builtins
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from anyshape.jit.frontend import Frontend, frontends
from anyshape.shapes import Size, maximum, minimum


def _as_size(value: object) -> tuple[Frontend, Size] | None:
    sizes = ((frontend, frontend.traced_size(value)) for frontend in frontends())
    return next(((frontend, size) for frontend, size in sizes if size is not None), None)


def _len(value: Any, /) -> Any:
    is_traced = any(frontend.traced_tensor(value) is not None for frontend in frontends())
    return value.shape[0] if is_traced and value.ndim else len(value)


def _isinstance(value: Any, kinds: Any, /) -> bool:
    return isinstance(0 if _as_size(value) else value, kinds)


def _fits(value: object) -> bool:
    return type(value) is int and value.bit_length() < 64


def _extremum(builtin: Callable[..., Any], symbolic: Callable[[Size, Size], Size]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        values = args[0] if len(args) == 1 else args
        if not kwargs and isinstance(values, tuple | list):
            found = [_as_size(value) for value in values]
            if any(found) and all(pair or _fits(value) for pair, value in zip(found, values, strict=True)):
                sizes = [pair[1] if pair else value for pair, value in zip(found, values, strict=True)]
                return next(filter(None, found))[0].size_proxy(reduce(symbolic, sizes))
        return builtin(*args, **kwargs)

    return choose


_SHADOWS: dict[str, Callable[..., Any]] = {
    "len": _len,
    "isinstance": _isinstance,
    "min": _extremum(builtins.min, minimum),
    "max": _extremum(builtins.max, maximum),
}
_users: Counter[int] = Counter()
_lock = threading.Lock()


def is_shadow(value: object) -> bool:
    return any(value is shadow for shadow in _SHADOWS.values())


@contextmanager
def size_aware_builtins(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    namespaces = list(namespaces)
    with _lock:
        for namespace in namespaces:
            _users[id(namespace)] += 1
            for name, shadow in _SHADOWS.items():
                namespace.setdefault(name, shadow)
    try:
        yield
    finally:
        with _lock:
            for namespace in namespaces:
                _users[id(namespace)] -= 1
                if not _users[id(namespace)]:
                    del _users[id(namespace)]
                    for name in [name for name in _SHADOWS if namespace.get(name) is _SHADOWS[name]]:
                        del namespace[name]
