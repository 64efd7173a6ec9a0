"""`compile`: which variant serves a call, what it read, and when to trace again."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from anyshape.backends.llvm.toolchain import IMPORTING
from anyshape.call.library import frontends
from anyshape.errors import ArgumentError

if TYPE_CHECKING:  # A process that only loads files needs none of these.
    from anyshape.capture.shape_policy import Policy
    from anyshape.jit.function import CompiledFunction
    from anyshape.jit.report import Report
    from anyshape.ops.quantization import Precision

__all__ = ["CompiledFunction", "Report", "compile", "explain"]

_CLASSES = {"CompiledFunction": ".function", "Report": ".report"}


def compile(
    model_or_function: Any = None,
    /,
    *,
    shapes: Policy = "dynamic",
    profile_runs: int = 3,
    max_programs: int | None = None,
    padding: str | int | None = None,
    strict: bool = False,
    precision: Precision | None = None,
) -> Any:
    """Compile a PyTorch module, or a function of torch tensors, NumPy arrays or anyshape tensors.

    `shapes` says which sizes and numbers are symbols: all from the first call (`dynamic`), those that have changed
    (`auto`), those that changed in `profile_runs` uncompiled calls (`profile`), or none (`static`). Once
    `max_programs` programs exist, or by default 8 for one kind of call, a call that none serves runs in Python. So does
    one that cannot be compiled whole, with its modules compiled and one warning; with `strict`, it raises instead.
    `padding` is the name or the position of a `[batch, length]` mask that is zero where results do not matter. They
    come back as zeros, and the work for them is skipped. `precision` is `int16`, `int8` or `int4`: matmuls and
    convolutions then run in integers, and results are approximate. Also a decorator, with or without options.
    """
    with IMPORTING:
        from anyshape.jit.function import CompiledFunction
        from anyshape.jit.options import Options

    options = Options(shapes, profile_runs, max_programs, padding, strict, precision)
    if model_or_function is None:
        return partial(compile, **vars(options))
    if padding is not None:
        from anyshape.capture.padding import require_parameter

        require_parameter(getattr(model_or_function, "forward", model_or_function), padding)
    for frontend in frontends():
        compile_function = partial(CompiledFunction, options=options, owner=frontend)
        if (compiled_module := frontend.compiled_module(model_or_function, compile_function)) is not None:
            return compiled_module
    if not callable(model_or_function):
        raise ArgumentError(f"compile takes a module or a function, not {type(model_or_function).__name__}")
    return CompiledFunction(model_or_function, options)


def explain(compiled: Any, /) -> Report:
    """Returns `compiled.explain()`, also for a module that has an `explain` of its own."""
    from anyshape.jit.function import compiled_function_of

    return compiled_function_of(compiled, "explain").explain()


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_CLASSES[name], __name__), name)
