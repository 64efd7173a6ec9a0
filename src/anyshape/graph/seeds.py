"""Random bits in a graph. They are a pure function of the call's seed, the draw and the element's position.

So passes may merge, move or repeat them as they do any arithmetic, and a mask need never be stored.
"""

from __future__ import annotations

from anyshape.graph.tracer import running_tracer
from anyshape.introspect.observation import RunEagerly
from anyshape.ops.bits import random_bits
from anyshape.ops.creation import Iota
from anyshape.ops.rules import require_valid_sizes
from anyshape.shapes import product
from anyshape.tensor import DType, Sizes, Tensor


def drawn_bits(seed_kind: type, sizes: Sizes) -> Tensor:
    """Returns int64 bits, independent of every other draw. The first draw adds the seed as the graph's last input."""
    tracer = running_tracer()
    require_valid_sizes(sizes)
    if tracer.is_seeded:
        raise RunEagerly("the code seeds the generator, and only PyTorch can make this draw from that seed")
    if tracer.seed is None:
        tracer.seed, tracer.seed_kind = tracer.add_input("seed", DType.int64, []), seed_kind
    tracer.draws += 1
    key = random_bits(tracer.seed, tracer.draws)
    for loop in tracer.loops:
        assert loop.binding_point is not None
        key = random_bits(key, loop.binding_point.symbols[0])
    return random_bits(key, Iota.operator(product(sizes)).view(sizes))
