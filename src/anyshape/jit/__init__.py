"""`compile`: which trace serves a call, what it read, and when to trace again."""

from __future__ import annotations

from functools import partial
from typing import Any

from anyshape.errors import ArgumentError
from anyshape.jit.frontend import frontends
from anyshape.jit.function import CompiledFunction

__all__ = ["CompiledFunction", "compile"]


def compile(model_or_function: Any = None, /, *, max_programs: int = 8) -> Any:
    """Compile a PyTorch module, or a function of torch tensors, NumPy arrays or anyshape tensors.

    The first call traces and compiles, with a symbol for every size. Once `max_programs` programs exist, a call that
    none of them serves runs uncompiled, with one warning. Also a decorator, with or without options.
    """
    if model_or_function is None:
        return partial(compile, max_programs=max_programs)
    for frontend in frontends():
        compile_function = partial(CompiledFunction, max_programs=max_programs, owner=frontend)
        if (stand_in := frontend.stand_in(model_or_function, compile_function)) is not None:
            return stand_in
    if not callable(model_or_function):
        raise ArgumentError(f"compile takes a module or a function, not {type(model_or_function).__name__}")
    return CompiledFunction(model_or_function, max_programs)
