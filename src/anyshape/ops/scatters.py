"""Operators that copy a tensor and store values at positions held in other tensors."""

from __future__ import annotations

from typing import Any

from anyshape.errors import ArgumentError, DTypeError
from anyshape.kernel import Index, Scalar, Source
from anyshape.kernel.build import neutral_number
from anyshape.ops.checks import CheckIndex
from anyshape.ops.creation import filled
from anyshape.ops.definition import Pattern, Primitive, composite, primitive
from anyshape.ops.indexing import (
    Take,
    along_axis,
    at_least_a_vector,
    indexed_position,
    require_indices,
    require_mask_fits,
    selection_of,
)
from anyshape.ops.pointwise import convert, floored_quotient, maximum, mul, where
from anyshape.ops.reductions import product_of_the_others
from anyshape.ops.rules import (
    axis_of,
    is_constant,
    replaced,
    require_equal,
    require_not_bool,
    require_same_dtype,
    require_tensors,
)
from anyshape.ops.sequential import UFUNCS
from anyshape.shapes import assume, eq, le, product, require
from anyshape.tensor import Array, DType, Tensor, TensorType, Typed


@primitive("prim::scatter(Tensor base, Tensor[] indices, Tensor values, str? function) -> Tensor")
class Scatter(Primitive):
    """A copy of `base` after `base[*indices] = values`. Of several writes to one place, the last stays.

    A function (`add`, `mul`, `maximum` or `minimum`) combines each value with what is there instead.
    The values have the shape of `base[*indices]` and the dtype of `base`. The caller checks the indices.
    """

    pattern = Pattern.SCATTER

    def shape(self, base: Typed, indices: tuple[Typed, ...], values: Typed, function: str | None) -> TensorType:
        return TensorType(base.sizes, base.dtype)

    def reference(
        self, result: TensorType, base: Array, indices: tuple[Array, ...], values: Array, function: str | None
    ) -> Array:
        updated = base.copy()
        if function:
            UFUNCS[function].at(updated, indices, values)
        else:
            updated[indices] = values
        return updated

    def lower(self, result: TensorType, index: Index, base: Source, *_: Any) -> Scalar:
        """Returns an element of the result before any value is stored."""
        return base.at(index)

    def destination(self, index: Index, base: Source, indices: tuple[Source, ...], values: Source) -> Index:
        return indexed_position(index, values.sizes, base.sizes, indices)

    def derivative(
        self,
        position: int,
        gradient: Tensor,
        result: Tensor,
        base: Tensor,
        indices: tuple[Tensor, ...],
        values: Tensor,
        function: str | None,
    ) -> Tensor:
        if function == "mul":
            if not position:
                return Scatter.operator(gradient, indices, values, function)
            return Take.operator(gradient, indices) * _other_factors(base, indices, values)
        if function in ("maximum", "minimum"):  # Ties share the gradient.
            won = base == result, values == Take.operator(result, indices)
            kept, stored = (convert(mask, base.dtype) for mask in won)
            share = gradient / Scatter.operator(kept, indices, stored, "add")
            return Take.operator(share, indices) * stored if position else share * kept
        if position:
            return Take.operator(gradient, indices)
        return gradient if function else Scatter.operator(gradient, indices, gradient.new_zeros(values.sizes), None)


def _other_factors(base: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> Tensor:
    """Returns, for each value, the product of the base element and the other values that go to its place."""

    def combined(terms: Tensor, function: str) -> Tensor:
        start = base if function == "mul" else terms.new_zeros(base.sizes)
        return Take.operator(Scatter.operator(start, indices, terms, function), indices)

    return product_of_the_others(values, lambda terms: combined(terms, "add"), lambda terms: combined(terms, "mul"))


_REDUCTIONS = {"sum": "add", "prod": "mul", "mean": "mean", "amax": "maximum", "amin": "minimum"}


def _function_named(reduce: str) -> str:
    message = "reduce must be one of {}, not {!r}"
    require(reduce in _REDUCTIONS, message, ", ".join(_REDUCTIONS), reduce, error=ArgumentError)
    return _REDUCTIONS[reduce]


def _reduced_into(
    base: Tensor, indices: list[Tensor], values: Tensor, function: str | None, include_self: bool
) -> Tensor:
    if include_self and function != "mean":
        return Scatter.operator(base, indices, values, function)
    # The elements of a slice all get as many values, so those are counted once for each slice.
    within = base.ndim - len(indices)
    ones, places = filled(values.sizes[: values.ndim - within], 1, DType.int64), base.sizes[: len(indices)]
    counts = Scatter.operator(ones.new_zeros(places), indices, ones, "add").view([*places, *[1] * within])
    if not include_self:
        identity = 0 if function in (None, "mean") else neutral_number(str(function), base.dtype)
        base = where(counts > 0, filled((), identity, base.dtype), base)
    if function != "mean":
        return Scatter.operator(base, indices, values, function)
    require_not_bool("a mean", base.dtype)
    counts = counts + 1 if include_self else maximum(counts, 1)
    totals = Scatter.operator(base, indices, values, "add")
    return totals / counts if base.dtype.is_floating_point else convert(floored_quotient(totals, counts), base.dtype)


def _scatter_along(
    x: Tensor, dim: int, index: Tensor, source: Any, function: str | None, include_self: bool = True
) -> Tensor:
    base, index = at_least_a_vector(x), at_least_a_vector(index)
    indices = along_axis("scatter", base, dim, index)
    values = at_least_a_vector(source) if isinstance(source, Tensor) else filled(index.sizes, source, x.dtype)
    require_same_dtype("scatter", x, values)
    message = "cannot scatter from shape {} with indices of shape {}"
    require(values.ndim == index.ndim, message, values.sizes, index.sizes)
    for axis, size in enumerate(index.sizes):
        require(le(size, values.sizes[axis]), message, values.sizes, index.sizes)
        values = values.narrow(axis, 0, size)
    return _reduced_into(base, indices, values, function, include_self).view(x.sizes)


@composite("anyshape::scatter(Tensor x, int dim, Tensor index, Tensor src) -> Tensor", numbers_as_tensors=True)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return _scatter_along(x, dim, index, source, None)


@composite("anyshape::scatter_add(Tensor x, int dim, Tensor index, Tensor src) -> Tensor")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter_along(x, dim, index, source, "add")


@composite(
    "anyshape::scatter_reduce(Tensor x, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) "
    "-> Tensor"
)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    return _scatter_along(x, dim, index, source, _function_named(reduce), include_self)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@composite(
    "anyshape::index_put(Tensor x, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
    numbers_as_tensors=True,
)
def index_put(x: Tensor, indices: tuple[Tensor | None, ...], values: Any, accumulate: bool) -> Tensor:
    values = values if isinstance(values, Tensor) else filled((), values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype is DType.bool and not values.ndim and not accumulate:
        ((axis, mask),) = given  # One value under one mask needs no count of the true elements.
        require_mask_fits(mask, x, axis)
        return x.masked_fill(mask.view([*mask.sizes, *[1] * (x.ndim - axis - mask.ndim)]), values)
    values = values if values.ndim else values.to(x.dtype)
    require_same_dtype("index_put", x, values)
    selection = selection_of(x, indices)
    values = without_leading_ones(values, len(selection.sizes)).expand(selection.sizes)
    updated = Scatter.operator(
        x.permute(selection.leading),
        selection.tensors,
        values.permute(_inverse(selection.order)),
        "add" if accumulate else None,
    )
    return updated.permute(_inverse(selection.leading))


def without_leading_ones(x: Tensor, rank: int) -> Tensor:
    """Drops leading axes of size 1, as an assignment does when the value has more axes than its target."""
    while x.ndim > rank and assume(eq(x.sizes[0], 1)):
        x = x.squeeze(0)
    return x


def _store_slices(
    name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, function: str | None, include_self: bool = True
) -> Tensor:
    require_indices(name, index)
    axis, index, base = axis_of(dim, x.ndim), at_least_a_vector(index), at_least_a_vector(x)
    message = f"{name} cannot store shape {{}} at indices of shape {{}} along dimension {{}} of shape {{}}"
    details, source = (source.sizes, index.sizes, axis, x.sizes), at_least_a_vector(source)
    require(index.ndim == 1, message, *details)
    require_equal(source.sizes, replaced(base.sizes, axis, *index.sizes), message, *details)
    CheckIndex.operator(index, base.sizes[axis], False, f"dimension {axis}")
    require_same_dtype(name, x, source)
    updated = _reduced_into(base.movedim(axis, 0), [index], source.movedim(axis, 0), function, include_self)
    return updated.movedim(0, axis) if x.ndim else updated.view(())


@composite("anyshape::index_add(Tensor x, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    require(x.ndim == source.ndim, "index_add cannot add shape {} to shape {}", source.sizes, x.sizes)
    scaled = source if is_constant(alpha, 1) else mul(source, filled((), alpha, source.dtype))
    return _store_slices("index_add", x, dim, index, scaled, "add")


@composite(
    "anyshape::index_reduce(Tensor x, int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True) "
    "-> Tensor"
)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    require(reduce != "sum", "index_reduce has no sum: use index_add", error=ArgumentError)
    return _store_slices("index_reduce", x, dim, index, source, _function_named(reduce), include_self)


def _require_int64(name: str, index: Tensor) -> None:
    require(index.dtype is DType.int64, f"{name} needs int64 indices, not {{}}", index.dtype, error=DTypeError)


@composite("anyshape::index_copy(Tensor x, int dim, Tensor index, Tensor source) -> Tensor")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _require_int64("index_copy", index)
    return _store_slices("index_copy", x, dim, index, source, None)


@composite("anyshape::index_fill(Tensor x, int dim, Tensor index, Tensor value) -> Tensor", numbers_as_tensors=True)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    require_tensors("index_fill", x, index)
    _require_int64("index_fill", index)
    require(index.ndim <= 1, "index_fill needs a vector of indices, not shape {}", index.sizes)
    axis, base = axis_of(dim, x.ndim), at_least_a_vector(x)
    chosen = index_put(filled((base.sizes[axis],), False, DType.bool), [index.flatten()], True)
    return base.masked_fill(chosen.view(replaced([1] * base.ndim, axis, base.sizes[axis])), value).view(x.sizes)


@composite("anyshape::take(Tensor x, Tensor index) -> Tensor")
def take(x: Tensor, index: Tensor) -> Tensor:
    _require_int64("take", index)
    CheckIndex.operator(index, product(x.sizes), True, "a tensor")
    return Take.operator(x.flatten(), [index])
