"""Replacements for `torch._check`, `torch.from_numpy`, and the functions by which libraries choose what to run."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from anyshape.errors import CheckError, Error
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tracing.proxy import Proxy
from anyshape.graph import current_tracer
from anyshape.introspect.callers import takes_conditions
from anyshape.shapes.numpy_arrays import fixed
from anyshape.shapes.queries import check_with

for _function in private.CHECKS:
    takes_conditions(_function)


def traced_check(original: Callable[..., None]) -> Callable[..., None]:
    def check(error_type: Any, cond: Any, message: Any) -> None:
        if current_tracer() is None or not isinstance(cond, bool):
            original(error_type, cond, message)
        else:
            check_with(_catchable_as(error_type), cond, message)

    return check


@cache
def _catchable_as(kind: type[Exception]) -> type[Error]:
    return CheckError if issubclass(CheckError, kind) else type("CheckError", (Error, kind), {})


def true_for_proxies(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda tensor: isinstance(tensor, Proxy) or original(tensor)


def answer_while_tracing(answer: bool | None, original: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces this code too, and would break its graph at a context variable.
        return answer if not torch.compiler.is_dynamo_compiling() and current_tracer() else original(*args, **kwargs)

    return choose


def taking_symbolic_arrays(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The tensor shares the array's memory, so the array's elements are fixed."""
    return wraps(original)(lambda array: original(fixed(array)))
