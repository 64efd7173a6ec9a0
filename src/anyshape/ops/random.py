"""Random tensors, for eager code. A trace would freeze their values, so compiled code refuses them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from anyshape.errors import ArgumentError, DTypeError
from anyshape.ops.creation import filled
from anyshape.ops.definition import with_options
from anyshape.ops.rules import require_valid_sizes
from anyshape.shapes import require, specialise
from anyshape.tensor import DEFAULT_FLOAT, Array, DType, Sizes, Tensor, TensorOptions, convert_array
from anyshape.tensor.modes import refuse_while_tracing
from anyshape.tensor.options import META


@cache
def _generator() -> np.random.Generator:
    """Returns the generator, which is made at the first draw because importing numpy.random is slow."""
    return np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Makes the random tensors that follow reproducible. They are not PyTorch's for the same seed."""
    _generator().bit_generator.state = np.random.default_rng(seed).bit_generator.state


def _drawn(name: str, sizes: Sizes, dtype: DType, options: TensorOptions, draw: Callable[[list[int]], Array]) -> Tensor:
    refuse_while_tracing(f"the operator {name}", "draw the numbers outside, and pass them as an argument")
    require_valid_sizes(sizes)
    if options.device == META:
        return filled(sizes, 0, dtype)
    return Tensor(convert_array(draw([specialise(size) for size in sizes]), dtype)).to(device=options.device)


def _floating(name: str, options: TensorOptions) -> DType:
    dtype = options.dtype or DEFAULT_FLOAT
    if not dtype.is_floating_point:
        raise DTypeError(f"{name} makes floating-point tensors, not {dtype}")
    return dtype


@with_options("anyshape::randn(SymInt[] size, *, OPTIONS) -> Tensor")
def randn(size: Sizes, options: TensorOptions) -> Tensor:
    return _drawn("randn", size, _floating("randn", options), options, _generator().standard_normal)


@with_options("anyshape::rand(SymInt[] size, *, OPTIONS) -> Tensor")
def rand(size: Sizes, options: TensorOptions) -> Tensor:
    dtype = _floating("rand", options)
    steps = 2 ** (dtype.finfo.nmant + 1)  # With finer steps, rounding could give 1.
    return _drawn("rand", size, dtype, options, lambda shape: _generator().integers(steps, size=shape) / steps)


@with_options("anyshape::randn_like(Tensor x, *, OPTIONS) -> Tensor")
def randn_like(x: Tensor, options: TensorOptions) -> Tensor:
    return randn(x.sizes, dtype=options.dtype or x.dtype, device=options.device)


@with_options("anyshape::rand_like(Tensor x, *, OPTIONS) -> Tensor")
def rand_like(x: Tensor, options: TensorOptions) -> Tensor:
    return rand(x.sizes, dtype=options.dtype or x.dtype, device=options.device)


@with_options("anyshape::randint.low(int low, int high, SymInt[] size, *, OPTIONS) -> Tensor")
def randint(low: int, high: int, size: Sizes, options: TensorOptions) -> Tensor:
    require(low < high, "randint needs low below high, but got {} and {}", low, high, error=ArgumentError)
    dtype = options.dtype or DType.int64
    least, most = dtype.limits
    fits = least <= low and high - 1 <= most
    require(fits, "{} cannot hold every integer from {} to {}", dtype, low, high - 1, error=ArgumentError)
    return _drawn("randint", size, dtype, options, lambda shape: _generator().integers(low, high, shape))


@with_options("anyshape::randint.high(int high, SymInt[] size, *, OPTIONS) -> Tensor")
def randint_from_zero(high: int, size: Sizes, options: TensorOptions) -> Tensor:
    return randint(0, high, size, dtype=options.dtype, device=options.device)
