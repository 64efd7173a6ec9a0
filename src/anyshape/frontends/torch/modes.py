"""Turns on our dispatch mode, function mode and patches for the length of a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from anyshape.call.aliasing import RunEagerly
from anyshape.frontends.numpy.factories import shape_functions
from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.seeding import following_seeds
from anyshape.frontends.torch.patches.table import patch_imported_libraries, torch_patches
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.frontends.torch.tracing.function_mode import TracingFunctionMode
from anyshape.frontends.torch.tracing.sizes import NUMBER_CLASSES
from anyshape.graph import Tracer
from anyshape.shapes.numbers import number_classes

_current: ContextVar[TracingDispatchMode | None] = ContextVar("anyshape_torch_dispatch_mode", default=None)
current_dispatch_mode = _current.get


@contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    patch_imported_libraries()
    dispatch_mode = TracingDispatchMode(tracer)
    cached_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # The cache would keep our proxies, or return casts of older weights.
    classes, token = number_classes.set(NUMBER_CLASSES), _current.set(dispatch_mode)
    try:
        with (
            private.below_autograd(),
            dispatch_mode,
            TracingFunctionMode(dispatch_mode),
            torch_patches,
            shape_functions,
            private.optimized_execution(False),  # TorchScript's profiler would fix every size.
            following_seeds(tracer),
        ):
            yield
        if dispatch_mode.failed_fallback:  # Only the data can tell whether the next call raises too.
            raise RunEagerly(f"the code catches an error that {dispatch_mode.failed_fallback} raised")
    finally:
        _current.reset(token)
        number_classes.reset(classes)
        torch.set_autocast_cache_enabled(cached_casts)
