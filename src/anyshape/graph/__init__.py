"""The IR with its printer, the verifier, the interpreter, and the tracer that builds it."""

from anyshape.graph import effects as _effects  # noqa: F401  (registers the key)
from anyshape.graph.ir import Graph, Node, Value, map_values
from anyshape.graph.tracer import Tracer, current_tracer
from anyshape.graph.verifier import verify

__all__ = ["Graph", "Node", "Tracer", "Value", "current_tracer", "map_values", "verify"]
