"""Operators that make, convert, rearrange, index or overwrite tensors."""

from __future__ import annotations

from typing import Any

from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, same_as_ours, translates
from anyshape.graph.tracer import running_tracer
from anyshape.ops.einsum import diagonal
from anyshape.ops.indexing import true_coordinates
from anyshape.ops.rules import axis_of, broadcast, require_same_dtype
from anyshape.shapes import eq, guard, product, specialise
from anyshape.tensor import DType, Tensor

same_as_ours("""
    arange cat chunk clone contiguous detach empty empty_like eye fill_ flip full full_like index.Tensor
    index_add index_select narrow.default new_empty new_full new_ones new_zeros
    nonzero.default one_hot ones ones_like
    permute repeat reshape roll scatter.src scatter.value scatter_add select slice split_with_sizes squeeze
    stack t take_along_dim transpose tril triu unbind unflatten unsqueeze view.default zero_ zeros zeros_like
""")

TRANSLATIONS |= {
    "nonzero_numpy": true_coordinates,
    "where.default": true_coordinates,
    "_unsafe_view": ours("reshape"),
    "lift_fresh": ours("clone"),  # What torch.tensor() makes may be written to.
    "split.Tensor": ours("split.size"),
    "split.sizes": ours("split_with_sizes"),
    "diagonal": diagonal,
    # Only TorchScript asks for these, and it takes plain ints.
    "size.default": lambda x: list(map(specialise, x.sizes)),
    "numel": lambda x: specialise(product(x.sizes)),
    "size.int": lambda x, dim: specialise(x.sizes[axis_of(dim, x.ndim)]),
    "detach_": lambda x: x,  # torch.tensor() ends with it.
    "alias": lambda x: x.view(x.sizes),
    "expand": lambda x, size, implicit=False: x.expand(size),
    "broadcast_tensors": lambda tensors: [x.expand(broadcast(*(x.sizes for x in tensors))) for x in tensors],
    "fill": lambda x, value: x.clone().fill_(value),
    "scalar_tensor": lambda value, dtype=None, **options: ours("full")(
        (), value, dtype=dtype or DType.float32, **options
    ),
    "to.dtype": lambda x, dtype, non_blocking=False, copy=False, *_: x.to(dtype=dtype, copy=copy),
    "to.device": lambda x, device, dtype, non_blocking=False, copy=False, *_: x.to(device, dtype, copy=copy),
    "to.other": lambda x, other, non_blocking=False, copy=False, *_: x.to(other, copy=copy),
    "to.dtype_layout": lambda x, non_blocking=False, **options: x.to(**options),
    "_to_copy": lambda x, non_blocking=False, **options: x.to(copy=True, **options),
}


@translates("pad")
def _pad(x: Tensor, amounts: list[Any], mode: str = "constant", value: Any = None) -> Tensor:
    padded, tracer = x.pad(amounts, mode, value), running_tracer()
    # PyTorch's result is row-major whatever `x` was, unless it only crops, or its channels might be last.
    if mode == "constant" and x.ndim < 4 and any(type(amount) is int and amount > 0 for amount in amounts):
        tracer.alias_of(padded).storage.is_row_major = tracer.knows_strides
    return padded


TRANSLATIONS["constant_pad_nd"] = lambda x, amounts, value=0: _pad(x, amounts, "constant", value)


@translates("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    """Skips the checks for an empty index, as PyTorch does."""
    is_unfit = index.dtype not in (DType.int64, DType.int32) or index.ndim != x.ndim
    if is_unfit and index.ndim and guard(eq(product(index.sizes), 0)):
        return x.new_empty(index.sizes)
    return x.gather(dim, index)


@translates("copy_")
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return x.copy_(source.expand(x.sizes)) if isinstance(source, Tensor) else x.fill_(source)


@translates("index_put.default")
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    require_same_dtype("index_put", x, values)
    return x.index_put(indices, values, accumulate)


@translates("flatten.using_ints")
def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    """With nothing to join, PyTorch returns the tensor itself, which a derivative by it can tell from a view."""
    flat = x.flatten(start, end)
    return x if flat.ndim == x.ndim else flat
