"""Turns on our dispatch mode, function mode and patches for the length of a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from anyshape.frontends.numpy.factories import shape_functions
from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.seeding import constant_draw, following_seeds
from anyshape.frontends.torch.patches.table import patch_imported_libraries, torch_patches
from anyshape.frontends.torch.tracing.autocast import Autocasts
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.frontends.torch.tracing.function_mode import TracingFunctionMode
from anyshape.frontends.torch.tracing.sizes import NUMBER_CLASSES
from anyshape.frontends.torch.tracing.wrappers import current_wrappers
from anyshape.graph import Tracer
from anyshape.introspect.observation import RunEagerly
from anyshape.shapes.numbers import number_classes

_current: ContextVar[TracingDispatchMode | None] = ContextVar("anyshape_torch_dispatch_mode", default=None)
current_dispatch_mode = _current.get
_keys_outside: ContextVar[tuple[Any, Any] | None] = ContextVar("anyshape_torch_keys_outside", default=None)


def _settings() -> tuple[object, ...]:
    return torch.is_grad_enabled(), Autocasts.current(), private.count_function_modes()


@contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    patch_imported_libraries()
    dispatch_mode = TracingDispatchMode(tracer, constant_draw)
    has_grad, autocasts = torch.is_grad_enabled(), Autocasts.current()
    cached_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # The cache would keep our proxies, or return casts of older weights.
    classes, token = number_classes.set(NUMBER_CLASSES), _current.set(dispatch_mode)
    keys = _keys_outside.set((private.included_keys(), private.excluded_keys()))
    wrappers = current_wrappers.set(dispatch_mode.wrappers)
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
            before, modes = _settings(), private.count_function_modes()
            try:
                yield
                if _settings() != before:
                    raise RunEagerly("the code leaves PyTorch's gradient mode, autocast or default device changed")
            finally:
                while private.count_function_modes() > modes:
                    private.pop_function_mode()
        dispatch_mode.refuse_shared_arrays()
        if dispatch_mode.failed_fallback:  # Only the data can tell whether the next call raises too.
            raise RunEagerly(f"the code catches an error that {dispatch_mode.failed_fallback} raised")
    finally:
        current_wrappers.reset(wrappers)
        _keys_outside.reset(keys)
        _current.reset(token)
        number_classes.reset(classes)
        torch.set_autocast_cache_enabled(cached_casts)
        private.set_grad_enabled(has_grad)
        autocasts.set()


@contextmanager
def not_intercepting() -> Iterator[None]:
    """Gives the user's code PyTorch as it was before the trace, with the gradient mode and autocast that it has set."""
    if (keys := _keys_outside.get()) is None:
        yield
        return
    autocasts = Autocasts.current()
    with private.without_function_modes(), private.without_dispatch_modes(), private.with_keys(*keys):
        autocasts.set()
        yield
