import pytest

from anyshape.graph import Tracer


@pytest.fixture
def trace():
    """Gives the graph of a function of anyshape tensors, and the weights that it read."""

    def trace(function, *examples):
        tracer = Tracer()
        with tracer.active():
            result = function(*(tracer.add_input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(examples)))
            return tracer.finish(result if isinstance(result, tuple) else [result]), tracer.weight_sources

    return trace
