"""What the commands that compare a model with eager PyTorch share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import typer

from anyshape.cli.arrays import flattened
from anyshape.cli.samples import SENTENCES
from anyshape.errors import UnsupportedError
from anyshape.jit.function import compiled_function_of
from anyshape.support.timing import describe_duration
from anyshape.tensor import Array

if TYPE_CHECKING:
    from anyshape.frontends.torch.interop.hub import HubModel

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
            error = UnsupportedError(f"{calls} of the model's calls ran in Python, so {consequence}", because=obstacles)
        error.at = None  # There is no user line to point at.
        raise error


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


def median_error(actual: Array | None, expected: Array) -> float:
    """As `relative_error`, but the median of those of the vectors along the last axis."""
    if actual is None or not (whole := relative_error(actual, expected)) < np.inf:
        return np.inf
    if expected.ndim < 2 or not expected.size:
        return whole
    pairs = zip(actual.reshape(-1, expected.shape[-1]), expected.reshape(-1, expected.shape[-1]), strict=True)
    return float(np.median([relative_error(*pair) for pair in pairs]))


def widened(arrays: dict[str, Array]) -> dict[str, Array]:
    """Half-precision results are compared with those of the float32 model."""
    halves = "float16", "bfloat16"
    return {name: x.astype(np.float32) if x.dtype.name in halves else x for name, x in arrays.items()}


class RealText:
    """The float32 model's results on a few sentences. A model that cannot take those gets made-up inputs."""

    def __init__(self, hub: HubModel, names: Sequence[str] = ()) -> None:
        calls = hub.text_inputs(SENTENCES, names)
        self.is_real, self._calls = bool(calls), calls or [hub.named_inputs(2, 9, names)]
        self.title = "real text" if self.is_real else "made-up inputs"
        self._expected = self._results(partial(hub.run, hub.model))

    def error_of(self, call: Callable[[Inputs], Any]) -> float:
        """Returns the relative L2 error over all the sentences, in the output for which it is largest."""
        actual = self._results(call)
        return float(np.max([relative_error(actual.get(name), wanted) for name, wanted in self._expected.items()]))

    def report(self, error: float) -> str:
        return f"relative L2 error against the float32 model, on {self.title}: {error:.1e}"

    def _results(self, call: Callable[[Inputs], Any]) -> dict[str, Array]:
        results = [widened(flattened(call(inputs))) for inputs in self._calls]
        return {name: np.concatenate([own[name].ravel() for own in results]) for name in results[0]}
