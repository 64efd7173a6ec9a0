"""The oracle for passes and for generated code: a whole graph, run on the eager kernels."""

from anyshape.errors import ShapeError
from anyshape.graph.interpreter import Interpreter
from anyshape.shapes.conditions import holds


def interpret(graph, inputs, weights=(), numbers=()):
    """`numbers` are the values of the symbols that follow the inputs' sizes."""
    sizes = dict(zip(graph.symbols, (*(size for x in inputs for size in x.shape), *numbers), strict=True))
    for fact in graph.facts:
        if not holds(fact, sizes):
            raise ShapeError(f"this graph serves only shapes where {fact}")
    given = dict(zip([*graph.inputs, *graph.weights], [*inputs, *weights], strict=True))
    interpreter = Interpreter(graph, sizes, given.__getitem__)
    interpreter.catch_up()
    return [interpreter.tensor_of(output) for output in graph.outputs]
