"""The calls of a compiled module, as they were before its hooks or its own `__call__` changed the arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.library import frontends
from anyshape.capture.examples import Example
from anyshape.errors import Error
from anyshape.graph import current_tracer
from anyshape.jit.variant import Variant

WHOLE_CALL = "_anyshape_whole_call"  # This method of a compiled module returns the function that a file must hold.
_MOST_SHAPES, _MOST_KINDS = 8, 64
_MOST_ELEMENTS = 1 << 20  # The data of a call is kept up to this size, since a hook may branch on it.


class OuterCalls:
    """`save` traces these again, with the Python that runs around the compiled `forward`."""

    def __init__(self, variants: Iterable[Variant]) -> None:
        self._variants = variants
        self._each: dict[Hashable, dict[Hashable, Example]] = {}
        self._made: dict[int, Example] = {}  # The traces of `forward` that these calls caused.

    def examples(self) -> list[Example]:
        """Returns these calls, and those that went straight to `forward`, as before a hook was added."""
        direct = [x.captured.example for x in self._variants if id(x.captured.example) not in self._made]
        return [*(x for own in list(self._each.values()) for x in list(own.values())), *direct]

    def noting(self, call: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_tracer():
            return call()
        before, example = list(self._variants), None
        with suppress(Error):  # A file could not take such arguments.
            arguments = Arguments(args, kwargs)
            kind = arguments.spec, *[frontend.mode() for frontend in frontends()]
            shapes: Hashable = tuple(tuple(x.shape) for x in arguments.tensors)
            known, example = self._each.get(kind, {}), Example.of(arguments)
        result = call()
        made = {id(x.captured.example): x.captured.example for x in self._variants if x not in before}
        self._made |= made
        is_new = example and shapes not in known and len(known) < _MOST_SHAPES and len(self._each) < _MOST_KINDS
        if example and (made or is_new):
            is_small = sum(map(math.prod, example.shapes)) <= _MOST_ELEMENTS
            with suppress(Error):
                example = example.with_data(arguments) if is_small else example
            self._each.setdefault(kind, {})[(shapes, *made) if shapes in known else shapes] = example
        return result
