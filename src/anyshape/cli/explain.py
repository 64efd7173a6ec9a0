"""`anyshape explain`: compile a Hugging Face model, call it at several shapes, and report what happened."""

from __future__ import annotations

from collections.abc import Sequence

import typer

from anyshape.frontends.torch.interop.hub import HubModel
from anyshape.jit import compile, explain
from anyshape.jit.report import Report


def explain_model(name: str, shapes: Sequence[tuple[int, int]]) -> Report:
    typer.echo(f"Loading {name}", err=True)
    hub = HubModel(name)
    fast = compile(hub.model)
    calls = [hub.inputs(batch, length) for batch, length in shapes]
    typer.echo("Compiling", err=True)
    for inputs in calls:
        hub.run(fast, inputs)
    typer.echo("Timing the kernels", err=True)
    with fast.profiling():
        for inputs in calls:
            hub.run(fast, inputs)
    return explain(fast)
