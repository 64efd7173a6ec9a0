"""Rarer ways to build a tensor from the elements of others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyshape.errors import ArgumentError, OutOfRangeError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, Translation, ours, size_of, translates
from anyshape.ops.creation import Iota
from anyshape.ops.einsum import diagonal
from anyshape.ops.pointwise import convert, where
from anyshape.ops.rules import axis_of, require_broadcasts_to, require_equal, require_same_dtype
from anyshape.shapes import eq, floor_div, gt, guard, known, maximum, mod, product, require, total
from anyshape.tensor import DType, Tensor


def _copy_of(view: str) -> Translation:
    def translation(*args: Any, **kwargs: Any) -> Any:
        result = TRANSLATIONS[view](*args, **kwargs)
        return result.clone() if isinstance(result, Tensor) else [part.clone() for part in result]

    return translation


_VIEWS = "alias diagonal expand permute select slice split_with_sizes squeeze t transpose unbind unfold unsqueeze"
TRANSLATIONS.update({f"{view}_copy": _copy_of(view) for view in _VIEWS.split()})
TRANSLATIONS |= {
    "narrow_copy": _copy_of("narrow.default"),
    "view_copy.default": _copy_of("reshape"),
    "split_copy": _copy_of("split.Tensor"),
    "unsafe_chunk": ours("chunk"),
    "unsafe_split": ours("split.size"),
}


def _with_part_replaced(name: str, view: Callable[..., Tensor]) -> Translation:
    def translation(x: Tensor, source: Tensor, *place: Any) -> Tensor:
        part = view(result := x.clone(), *place)
        message = f"{name} cannot put shape {{}} for shape {{}}"
        require_equal(source.sizes, part.sizes, message, source.sizes, part.sizes)
        part.copy_(source)
        return result

    return translation


for _view in "select", "slice", "diagonal":
    TRANSLATIONS[f"{_view}_scatter"] = _with_part_replaced(f"{_view}_scatter", ours(_view))


@translates("diag_embed")
def _on_diagonal(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    require(x.ndim > 0, "diag_embed needs a tensor with at least one axis")
    axes = [axis_of(dim, x.ndim + 1) for dim in (dim1, dim2)]
    require(axes[0] != axes[1], "a diagonal needs two different axes, not {} and {}", dim1, dim2)
    before, after = maximum(size_of(offset), 0), maximum(-size_of(offset), 0)
    by_column = x.pad([before, after]).unsqueeze(-2)
    columns = Iota.operator(by_column.sizes[-1])
    return where(columns.unsqueeze(1) + offset == columns, by_column, x.new_zeros(())).movedim([-2, -1], axes)


@translates("diag")
def _diag(x: Tensor, offset: int = 0) -> Tensor:
    require(x.ndim in (1, 2), "diag needs a vector or a matrix, not shape {}", x.sizes)
    return _on_diagonal(x, offset) if x.ndim == 1 else diagonal(x, offset).clone()


@translates("block_diag")
def _block_diagonal(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        raise NotTranslated
    for x in tensors:
        require(x.ndim <= 2, "block_diag needs tensors of at most two axes, not shape {}", x.sizes)
    blocks = [x.view([*[1] * (2 - x.ndim), *x.sizes]) for x in tensors]
    widths = [block.sizes[1] for block in blocks]
    return ours("cat")([block.pad([total(widths[:i]), total(widths[i + 1 :])]) for i, block in enumerate(blocks)])


@translates("rot90")
def _rotated(x: Tensor, turns: int = 1, dims: Any = (0, 1)) -> Tensor:
    axes = [axis_of(dim, x.ndim) for dim in dims]
    require(len(axes) == 2 and axes[0] != axes[1], "rot90 needs two different axes, not {}", dims)
    flipped = x.flip(([], axes[1:], axes, axes[:1])[turns % 4]) if turns % 4 else x.clone()
    return flipped.transpose(*axes) if turns % 2 else flipped


@translates("kron")
def _kronecker(x: Tensor, other: Tensor) -> Tensor:
    rank = max(x.ndim, other.ndim)
    outer, inner = ((1,) * (rank - one.ndim) + one.sizes for one in (x, other))
    blocks = x.view([n for size in outer for n in (size, 1)]) * other.view([n for size in inner for n in (1, size)])
    return blocks.reshape([a * b for a, b in zip(outer, inner, strict=True)])


@translates("channel_shuffle")
def _channel_shuffle(x: Tensor, groups: Any) -> Tensor:
    groups, message = size_of(groups), "channel_shuffle cannot make {} groups of the channels of shape {}"
    require(x.ndim > 2 and gt(groups, 0), message, groups, x.sizes)
    require(eq(mod(x.sizes[1], groups), 0), message, groups, x.sizes)
    return x.unflatten(1, [groups, floor_div(x.sizes[1], groups)]).transpose(1, 2).flatten(1, 2).clone()


@translates("sum_to_size")
def _sum_to_size(x: Tensor, size: Any) -> Tensor:
    sizes, extra = tuple(map(size_of, size)), x.ndim - len(size)
    require_broadcasts_to(sizes, x.sizes, "the sum")
    same = ((known if n == 1 else guard)(eq(n, own)) for n, own in zip(sizes, x.sizes[extra:], strict=True))
    axes = [*range(extra), *(axis for axis, is_same in enumerate(same, extra) if not is_same)]
    if axes and not x.dtype.is_floating_point:
        raise NotTranslated
    return x.sum(axes).view(sizes) if axes else x if x.ndim else x.clone()


@translates("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.dtype is not DType.int64:
        raise NotTranslated
    require_same_dtype("put", x, source)
    counts = product(index.sizes), product(source.sizes)
    require(eq(*counts), "put got {} indices for {} values", *counts, error=OutOfRangeError)
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.sizes)


@translates("scatter.reduce", "scatter.value_reduce")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    require(reduce in ("add", "multiply"), "reduce must be add or multiply, not {!r}", reduce, error=ArgumentError)
    values = source if isinstance(source, Tensor) else x.new_full(index.sizes, source)
    return x.scatter_reduce(dim, index, values, "sum" if reduce == "add" else "prod")


@translates("linspace")
def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    for bound in start, end:
        require(not getattr(bound, "ndim", 0), "linspace needs numbers, or tensors without axes, as its ends")
    return ours("linspace")(*(x.item() if isinstance(x, Tensor) else x for x in (start, end)), steps, **options)


@translates("logspace")
def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, dtype: Any = None, **options: Any) -> Tensor:
    if dtype is not None and not dtype.is_floating_point:  # An integer would depend on the last bit of a power.
        raise NotTranslated
    return convert(base ** _linspace(start, end, steps, dtype=DType.float64, **options), dtype or DType.float32)
