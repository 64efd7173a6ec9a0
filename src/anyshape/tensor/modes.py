"""Whether this thread records gradients, and whether it is tracing. Both are dispatch keys."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from anyshape.dispatch.keys import BACKEND_OF, Key, local_keys
from anyshape.errors import UnsupportedError

P = ParamSpec("P")
R = TypeVar("R")

AUTOGRAD_KEYS = sum(key.bit for key in BACKEND_OF)
_outer_modes: ContextVar[tuple[bool, ...]] = ContextVar("anyshape_outer_grad_modes", default=())


def is_grad_enabled() -> bool:
    return local_keys.get()[1] & AUTOGRAD_KEYS != 0


def is_tracing() -> bool:
    included, allowed = local_keys.get()
    return included & allowed & Key.Tracer.bit != 0


def refuse_while_tracing(what: str, fix: str) -> None:
    if is_tracing():
        raise UnsupportedError(f"{what} is not supported inside compiled code", fix=fix)


class GradMode:
    """A context manager and a decorator. One object may be entered again, and on several threads."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> None:
        _outer_modes.set((*_outer_modes.get(), is_grad_enabled()))
        _set_grad_mode(self._enabled)

    def __exit__(self, *exception: object) -> None:
        *rest, outer = _outer_modes.get()
        _outer_modes.set(tuple(rest))
        _set_grad_mode(outer)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def in_mode(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generator_in_mode(*args: P.args, **kwargs: P.kwargs) -> Any:
            # Each step runs in this mode, and the caller's code between the steps in its own.
            generator: Any = function(*args, **kwargs)
            resume, given = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        return generator_in_mode if inspect.isgeneratorfunction(function) else in_mode


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Turns off autograd recording, as a context manager or a decorator."""
    return GradMode(False) if function is None else GradMode(False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Undoes an enclosing `no_grad`."""
    return GradMode(True) if function is None else GradMode(True)(function)


def _set_grad_mode(enabled: bool) -> None:
    included, allowed = local_keys.get()
    local_keys.set((included, allowed | AUTOGRAD_KEYS if enabled else allowed & ~AUTOGRAD_KEYS))
