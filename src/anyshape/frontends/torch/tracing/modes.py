"""Puts PyTorch under our modes for the length of a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from anyshape.call.aliasing import RunEagerly
from anyshape.frontends.torch import private
from anyshape.frontends.torch.autograd import functions  # noqa: F401  They register what they replace.
from anyshape.frontends.torch.patches import (
    control_flow,  # noqa: F401  They register what they replace.
    transformer,  # noqa: F401  They register what they replace.
)
from anyshape.frontends.torch.patches.replacing import replaced_functions
from anyshape.frontends.torch.patches.seeding import following_seeds
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.frontends.torch.tracing.function_mode import TracingFunctionMode
from anyshape.frontends.torch.tracing.sizes import NUMBER_CLASSES
from anyshape.graph import Tracer
from anyshape.shapes.numbers import number_classes

_current: ContextVar[TracingDispatchMode | None] = ContextVar("anyshape_torch_operators", default=None)
current_operators = _current.get


@contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    operators = TracingDispatchMode(tracer)
    cached_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # It would keep our proxies, or hand us casts of older weights.
    classes, token = number_classes.set(NUMBER_CLASSES), _current.set(operators)
    try:
        with (
            private.below_autograd(),
            operators,
            TracingFunctionMode(operators),
            replaced_functions,
            private.optimized_execution(False),  # TorchScript's profiler would fix every size.
            following_seeds(tracer),
        ):
            yield
        if operators.failed_fallback:  # Only the data can tell whether the next call raises too.
            raise RunEagerly(f"the code catches an error that {operators.failed_fallback} raised")
    finally:
        _current.reset(token)
        number_classes.reset(classes)
        torch.set_autocast_cache_enabled(cached_casts)
