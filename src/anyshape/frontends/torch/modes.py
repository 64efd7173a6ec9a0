"""Puts PyTorch under our modes for the length of a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from anyshape.frontends.torch import control_flow, functions, private, transformer  # noqa: F401  They register what they replace.
from anyshape.frontends.torch.dispatch_mode import Operators
from anyshape.frontends.torch.function_mode import Bindings
from anyshape.frontends.torch.replacing import replaced_functions
from anyshape.frontends.torch.seeding import following_seeds
from anyshape.frontends.torch.sizes import NUMBER_CLASSES
from anyshape.graph import Tracer
from anyshape.jit.layouts import CannotShare
from anyshape.shapes.numbers import number_classes

_current: ContextVar[Operators | None] = ContextVar("anyshape_torch_operators", default=None)
current_operators = _current.get


@contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    operators = Operators(tracer)
    cached_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # It would keep our proxies, or hand us casts of older weights.
    classes, token = number_classes.set(NUMBER_CLASSES), _current.set(operators)
    try:
        with (
            private.below_autograd(),
            operators,
            Bindings(operators),
            replaced_functions,
            private.optimized_execution(False),  # TorchScript's profiler would fix every size.
            following_seeds(tracer),
        ):
            yield
        if operators.failed_fallback:  # Only the data can tell whether the next call raises too.
            raise CannotShare(f"the code catches an error that {operators.failed_fallback} raised")
    finally:
        _current.reset(token)
        number_classes.reset(classes)
        torch.set_autocast_cache_enabled(cached_casts)
