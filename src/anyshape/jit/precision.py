"""Decides whether `precision=` applies to a trace, and says so where it does not."""

from __future__ import annotations

import warnings
from dataclasses import replace

from anyshape.call.signature import CallSignature
from anyshape.errors import UnsupportedError
from anyshape.graph import Graph
from anyshape.introspect.frames import user_line
from anyshape.jit.options import Options
from anyshape.ops.quantization import Precision
from anyshape.support.timing import stage


def applicable_precision(options: Options, signature: CallSignature, name: str) -> Precision | None:
    if options.precision is None or not (signature.graph.is_on_gpu or signature.needing_grad):
        return options.precision
    cause = _why_not(signature.graph, options.precision)
    fix = "leave it out, or use half precision" if signature.graph.is_on_gpu else "call it under torch.no_grad()"
    if options.strict:
        raise UnsupportedError(cause, fix=fix)
    message = f"anyshape runs {name} exactly, because {cause}; {fix}"
    warnings.warn_explicit(message, RuntimeWarning, *(user_line() or ("<unknown>", 0)))
    return None


def with_precision(graph: Graph, precision: Precision | None, options: Options) -> Graph:
    if options.precision is None:
        return graph
    if precision is None:
        return replace(graph, remarks=(*graph.remarks, _why_not(graph, options.precision)))
    from anyshape.passes.precision import narrow

    with stage("passes"):
        return narrow(graph, precision).graph


def _why_not(graph: Graph, precision: Precision) -> str:
    return f"precision={precision!r} does not apply {'on a GPU' if graph.is_on_gpu else 'with gradients on'}"
