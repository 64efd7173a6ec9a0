"""The device-neutral scalar and loop language that lowerings return and back ends compile."""

from anyshape.kernel.build import apply, as_index, branch, cast, constant, index_value, reduce, select
from anyshape.kernel.indexing import Index, Source, broadcast_index, flatten, loop_nest, unflatten
from anyshape.kernel.scalar import Buffer, Scalar

__all__ = [
    "Buffer", "Index", "Scalar", "Source", "apply", "as_index", "branch", "broadcast_index", "cast", "constant",
    "flatten", "index_value", "loop_nest", "reduce", "select", "unflatten",
]  # fmt: skip
