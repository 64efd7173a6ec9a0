"""What the commands that compare a model with eager PyTorch share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import typer

from anyshape.errors import Error
from anyshape.jit.function import compiled_function_of
from anyshape.support.timing import describe_duration
from anyshape.tensor import Array

Inputs = dict[str, Any]


@contextmanager
def step(title: str) -> Iterator[None]:
    start = time.perf_counter()
    typer.echo(f"{title} ... ", nl=False, err=True)
    try:
        yield
        typer.echo(describe_duration(time.perf_counter() - start), nl=False, err=True)
    finally:
        typer.echo(err=True)


def timed(call: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    """Returns the seconds that the call takes, and its result."""
    start = time.perf_counter()
    result = call(argument)
    return time.perf_counter() - start, result


def require_native(fast: object, consequence: str) -> None:
    """A call that runs in Python equals eager, so no comparison of results would notice it."""
    function = compiled_function_of(fast, "a command")
    if calls := function.eager_calls:
        with function.paused() as (_, _, obstacles):
            raise Error(f"{calls} of the model's calls ran in Python, so {consequence}", because=obstacles)


def describe(inputs: Inputs) -> str:
    return ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())


def relative_error(actual: Array | None, expected: Array) -> float:
    """Returns the relative L2 error, or infinity if the type or any NaN or infinity differs from eager's."""
    if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return np.inf
    difference = np.linalg.norm(actual[is_finite] - expected[is_finite])
    return float(difference / (np.linalg.norm(expected[is_finite]) or 1))
