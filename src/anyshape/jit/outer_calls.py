"""The calls of a compiled module, as they were before its hooks or its own `__call__` changed the arguments."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

from anyshape.call.arguments import Arguments
from anyshape.call.library import frontends
from anyshape.call.tree import Constant, Node, walk
from anyshape.capture.examples import Example
from anyshape.errors import Error
from anyshape.graph import current_tracer
from anyshape.jit.variant import Variant

WHOLE_CALL = "_anyshape_whole_call"  # This method of a compiled module returns the function that a file must hold.
_MOST_SHAPES, _MOST_KINDS, _MOST_SUMMARIES = 8, 64, 1024
_MOST_ELEMENTS = 1 << 20  # The data of a call is kept up to this size, since a hook may branch on it.


class OuterCalls:
    """`save` traces these again, with the Python that runs around the compiled `forward`."""

    def __init__(self, variants: Iterable[Variant]) -> None:
        self._variants = variants
        self._each: dict[Hashable, dict[Hashable, Example]] = {}
        self._latest: deque[Example] = deque(maxlen=_MOST_SHAPES)
        self._seen: set[Hashable] = set()
        self._made: dict[int, Example] = {}  # The traces of `forward` that these calls caused.

    def examples(self) -> list[Example]:
        """Returns these calls, and those that went straight to `forward`, as before a hook was added."""
        direct = [x.captured.example for x in self._variants if id(x.captured.example) not in self._made]
        return [*(x for own in list(self._each.values()) for x in list(own.values())), *self._latest, *direct]

    def noting(self, call: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call, and keeps it if it succeeds."""
        if current_tracer():
            return call()
        before, summary = list(self._variants), _summary(args, kwargs)
        arguments = None if summary in self._seen else _flattened(args, kwargs)
        result = call()
        if made := {id(x.captured.example) for x in self._variants if x not in before}:
            examples = (x.captured.example for x in self._variants)
            self._made = {id(x): x for x in examples if id(x) in made or id(x) in self._made}
            arguments = arguments or _flattened(args, kwargs)
        if arguments:
            with suppress(Error):
                self._keep(arguments, bool(made))
            if summary and len(self._seen) < _MOST_SUMMARIES:
                self._seen.add(summary)
        return result

    def _keep(self, arguments: Arguments, was_traced: bool) -> None:
        kind = arguments.spec, *[frontend.mode() for frontend in frontends()]
        shapes, known = tuple(tuple(x.shape) for x in arguments.tensors), self._each.get(kind)
        if known is None:
            trees = (tree for _, tree in walk(Node(tuple, arguments.spec)))
            if len(self._each) >= _MOST_KINDS or any(isinstance(x, Constant) and x.is_object for x in trees):
                return
            known = self._each[kind] = {}
        key = shapes, tuple(arguments.numbers)
        if was_traced or (key not in known and len(known) < _MOST_SHAPES):
            example, is_small = Example.of(arguments), sum(map(math.prod, shapes)) <= _MOST_ELEMENTS
            known[len(known) if key in known else key] = example.with_data(arguments) if is_small else example
        elif key not in known:
            self._latest.append(Example.of(arguments))


def _summary(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Tells calls of tensors and flags apart, at less cost than flattening them. It is None for any other call."""
    values = (*args, *kwargs.values())
    try:
        return tuple(kwargs), *[x if x is None or type(x) is bool else (type(x), x.dtype, *x.shape) for x in values]
    except (AttributeError, TypeError, RuntimeError):
        return None


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    try:
        return Arguments(args, kwargs)
    except Error:  # A file could not take such arguments.
        return None
