"""`anyshape bench`: a Hugging Face model beside eager PyTorch, on made-up inputs of several shapes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import typer
from rich.console import Console
from rich.table import Column, Table

from anyshape.cli.arrays import flattened
from anyshape.cli.comparing import RealText, describe, median_error, relative_error, require_native, step, timed
from anyshape.cli.numerics import Numerics
from anyshape.errors import ArgumentError, Error
from anyshape.jit import compile
from anyshape.jit.function import compiled_function_of
from anyshape.settings import thread_count
from anyshape.support.timing import describe_duration

if TYPE_CHECKING:
    from anyshape.frontends.torch.interop.hub import HubModel

_PROMPT = 32
_SETTLING = 0.1  # Seconds to wait, since each library's threads spin for a while after a call.


class _Case(NamedTuple):
    title: str
    call: Callable[[Any], Any]  # Takes the eager or the compiled model.
    error_of: Callable[[Any], float]  # Takes the compiled model's result.


def run_bench(name: str, shapes: Sequence[tuple[int, int]], tokens: int, rounds: int, numerics: Numerics) -> None:
    with step(f"Loading {name}"):
        from anyshape.frontends.torch.interop.hub import HubModel

        hub = HubModel(name, has_head=True)
    with hub.on_threads(thread_count()):
        with step("Running eager PyTorch"):
            text = RealText(hub) if numerics.is_lossy else None
            hub = hub.converted(numerics.dtype)
            cases = _forward_cases(hub, shapes, median_error if numerics.is_lossy else relative_error)
            if tokens and hub.generates_text:
                cases.append(_generation_case(hub, tokens))
        with step(f"Compiling {type(hub.model).__name__}"):
            first_call = timed(cases[0].call, fast := compile(hub.model, **numerics.compile_options))[0]
            errors = [case.error_of(case.call(fast)) for case in cases]
            text_error = text.error_of(lambda inputs: hub.run(fast, hub.in_own_dtype(inputs))) if text else 0.0
        with step("Timing"):
            times = [[_round(cases, model) for model in (hub.model, fast)] for _ in range(rounds)]

    titles = "eager", "anyshape", "speed-up", "error"
    table, speed_ups = Table(Column("call", overflow="fold"), *(Column(x, justify="right") for x in titles)), []
    for case, eager, ours, error in zip(cases, *np.median(times, axis=0), errors, strict=True):
        speed_ups.append(eager / ours)
        table.add_row(case.title, *map(describe_duration, (eager, ours)), f"{eager / ours:.1f}x", f"{error:.1e}")
    Console(markup=False, highlight=False, emoji=False).print(table)
    function = compiled_function_of(fast, "bench")
    typer.echo(f"Speed-up:   {statistics.geometric_mean(speed_ups):.1f}x, as a geometric mean")
    typer.echo(f"Threads:    {thread_count()}")
    typer.echo(f"First call: {describe_duration(first_call)} (less once its code is cached)")
    typer.echo(f"Programs:   {len(function.programs)}, and {function.eager_calls} uncompiled calls")
    if text:
        typer.echo(f"Accuracy:   {text.report(text_error)}")
    if function.fallbacks:
        typer.echo(f"Run by PyTorch: {', '.join(function.fallbacks)}")
    checked = [(f"at {case.title}", error) for case, error in zip(cases, errors, strict=True)]
    for where, error in checked + ([(f"on {text.title}", text_error)] if text else []):
        if not error <= (tolerance := numerics.tolerance):
            raise Error(f"{where}, it differs from eager by {error:.1e}, and {tolerance:.1e} is allowed")
    require_native(fast, "these times are not those of whole programs")


def _forward_cases(hub: HubModel, shapes: Sequence[tuple[int, int]], measure: Callable[..., float]) -> list[_Case]:
    def error_of(expected: dict[str, Any], result: Any) -> float:
        actual = flattened(result)
        return float(np.max([measure(actual.get(name), wanted) for name, wanted in expected.items()]))

    cases: dict[str, _Case] = {}  # Shapes may give the same inputs: an image's sides are fixed.
    for inputs in (hub.in_own_dtype(hub.named_inputs(*shape)) for shape in shapes):
        title = describe(dict([next(iter(inputs.items()))]))
        try:
            expected = flattened(hub.run(hub.model, inputs))
        except Exception as error:
            cause = f"the model does not run on {describe(inputs)}: {error}"
            raise ArgumentError(cause, fix="choose other shapes with --shape") from None
        cases[title] = _Case(title, partial(hub.run, inputs=inputs), partial(error_of, expected))
    return list(cases.values())


def _generation_case(hub: HubModel, tokens: int) -> _Case:
    hub.choose_greedily()
    context = getattr(hub.model.config, "max_position_embeddings", None) or 2 * _PROMPT + tokens
    prompt = hub.inputs(1, length := min(_PROMPT, context // 2))["input_ids"]
    tokens = min(tokens, context - length)
    generate = partial(hub.generate, prompt=prompt, tokens=tokens)
    return _Case(f"generate {tokens} after {length}", generate, partial(hub.error_of_choices, prompt, tokens))


def _round(cases: Sequence[_Case], model: Any) -> list[float]:
    time.sleep(_SETTLING)
    cases[0].call(model)  # It wakes the threads.
    return [timed(case.call, model)[0] for case in cases]
