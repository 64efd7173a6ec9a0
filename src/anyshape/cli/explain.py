"""`anyshape explain`: compile a Hugging Face model, call it at several shapes, and report what happened."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape.frontends.torch.interop.hub import HubModel
from anyshape.jit import compile, explain
from anyshape.jit.report import Report


def explain_model(name: str, shapes: Sequence[tuple[int, int]], progress: Callable[[str], None]) -> Report:
    progress(f"Loading {name}")
    hub = HubModel(name)
    fast = compile(hub.model)
    calls = [hub.inputs(batch, length) for batch, length in shapes]
    progress("Compiling")
    for inputs in calls:
        hub.run(fast, inputs)
    progress("Timing the kernels")
    with fast.profiling():
        for inputs in calls:
            hub.run(fast, inputs)
    return explain(fast)
