"""For the length of a trace, a few of PyTorch's Python functions run our versions, under whatever name they are called.

A call on another thread meanwhile runs the original.
"""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

from anyshape.capture.redirection import redirect_from_the_start
from anyshape.graph import current_tracer
from anyshape.introspect.rewriting import as_copy_of
from anyshape.system.patching import Patch, Switch


def _forwarding(*args: Any, **kwargs: Any) -> Any:
    target: Any = "the target"
    return target(*args, **kwargs)


def _forwarding_generator(*args: Any, **kwargs: Any) -> Any:
    target: Any = "the target"
    return (yield from target(*args, **kwargs))


class SwapCode(Patch):
    """Swaps a function's `__code__`, so that a call runs `replacement(original, *args, **kwargs)`."""

    when = "while tracing"  # The code is put back, since Dynamo and TorchScript read it.

    def applies(self) -> object:
        return current_tracer()

    def install(self, owner: Any, name: str, theirs: Any) -> Switch:
        original = FunctionType(theirs.__code__, theirs.__globals__, None, theirs.__defaults__, theirs.__closure__)
        original.__kwdefaults__, ours, applies = theirs.__kwdefaults__, self.replacement, self.applies
        redirect_from_the_start(original)

        def target(*args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs) if applies() else original(*args, **kwargs)

        code = (_forwarding_generator if inspect.isgeneratorfunction(theirs) else _forwarding).__code__
        code = code.replace(co_consts=tuple(target if x == "the target" else x for x in code.co_consts))
        code = as_copy_of(original.__code__, code)
        return lambda is_on: setattr(theirs, "__code__", code if is_on else original.__code__)
