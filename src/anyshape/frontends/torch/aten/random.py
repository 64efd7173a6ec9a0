"""Random tensors, sampling and dropout. They follow PyTorch's distributions, and not its bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anyshape.errors import ArgumentError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, Translation, ours, size_of, translates
from anyshape.graph.seeds import drawn_bits
from anyshape.ops.arithmetic import in_floats
from anyshape.ops.assertions import CheckAll
from anyshape.ops.pointwise import add, convert, floored_rest, where
from anyshape.ops.rules import broadcast, require_broadcasts_to, require_floating
from anyshape.shapes import all_of, ge, gt, le, lt, require
from anyshape.tensor import DType, Sizes, Tensor

_bits = partial(drawn_bits, torch.Tensor)


def _draws(*keys: str) -> Callable[[Translation], Translation]:
    """Registers a random operator's translation, which declines a call with the user's own generator."""

    def register(draw: Translation) -> Translation:
        def translation(*args: Any, generator: object = None, **kwargs: Any) -> Any:
            if generator is not None:
                raise NotTranslated
            return draw(*args, **kwargs)

        TRANSLATIONS.update(dict.fromkeys(keys, translation))
        return draw

    return register


def _whole_below(sizes: Sizes, digits: int, dtype: DType) -> Tensor:
    """Returns random integers below `2**digits`, as floats. Small ones pass through int32, which converts faster."""
    bits = _bits(sizes)
    return convert((bits if digits > 31 else convert(bits, DType.int32)) & (2**digits - 1), dtype.arithmetic)


def _unit(sizes: Sizes, dtype: DType) -> Tensor:
    """Returns uniform numbers in [0, 1), on a grid that the dtype holds exactly, so that rounding cannot give 1."""
    digits = dtype.finfo.nmant + 1
    return _whole_below(sizes, digits, dtype) * 2.0**-digits


def _open_unit(x: Tensor) -> Tensor:
    """Returns uniform numbers in (0, 1), with the shape of `x` and the precision of its arithmetic."""
    require_floating("a random draw", x)
    digits = x.dtype.arithmetic.finfo.nmant
    return (_whole_below(x.sizes, digits, x.dtype) + 0.5) * 2.0**-digits


def _gaussian(x: Tensor) -> Tensor:
    return (_open_unit(x).log() * -2).sqrt() * (_open_unit(x) * math.tau).cos()


def _happens(sizes: Sizes, p: Any, dtype: DType = DType.float32) -> Tensor:
    return _unit(sizes, dtype) < p


def _require_probability(name: str, p: float) -> None:
    require(0 <= p <= 1, f"the probability of {name} must lie between 0 and 1, not {{}}", p, error=ArgumentError)


@_draws("uniform")
def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    require_floating("uniform_", x)
    require(low <= high, "uniform_ needs from <= to, but got {} and {}", low, high, error=ArgumentError)
    first, last = x.new_full((), low), x.new_full((), high)
    is_finite = high - low <= float(x.dtype.finfo.max)
    require(is_finite, "{} cannot hold the distance from {} to {}", x.dtype, low, high, error=ArgumentError)
    drawn = convert(_unit(x.sizes, x.dtype.arithmetic) * (high - low) + low, x.dtype)
    return where(drawn < last, drawn, first)


def _rand(x: Tensor) -> Tensor:
    require_floating("rand", x)
    return convert(_unit(x.sizes, x.dtype), x.dtype)


@_draws("normal_functional")
def _normal(x: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    if isinstance(std, Tensor):
        CheckAll.operator(std >= 0, "normal needs every std to be at least 0")
    else:
        require(std >= 0, "normal needs a std of at least 0, not {}", std, error=ArgumentError)
    return convert(_gaussian(x) * std + mean, x.dtype)


@_draws("normal_")
def _normal_in_place(x: Tensor, *args: Any) -> Tensor:
    return x._update(_normal(x, *args))


@_draws("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def _normal_around(mean: Any, std: Any = 1.0) -> Tensor:
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    return _normal(tensors[0].new_empty(broadcast(*(x.sizes for x in tensors))), mean, std)


@_draws("normal.float_float")
def _normal_of_size(mean: float, std: float, size: Any, **options: Any) -> Tensor:
    return _normal(ours("empty")(size, **options), mean, std)


@_draws("exponential")
def _exponential(x: Tensor, rate: float = 1.0) -> Tensor:
    require(rate > 0, "exponential_ needs a rate above 0, not {}", rate, error=ArgumentError)
    return convert(_open_unit(x).log() / -rate, x.dtype)


@_draws("log_normal")
def _log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    require(std > 0, "log_normal_ needs a std above 0, not {}", std, error=ArgumentError)
    return convert((_gaussian(x) * std + mean).exp(), x.dtype)


@_draws("cauchy")
def _cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    require(sigma > 0, "cauchy_ needs a sigma above 0, not {}", sigma, error=ArgumentError)
    return convert(((_open_unit(x) - 0.5) * math.pi).tan() * sigma + median, x.dtype)


@_draws("geometric")
def _geometric(x: Tensor, p: float) -> Tensor:
    require(0 < p < 1, "geometric_ needs a p between 0 and 1, not {}", p, error=ArgumentError)
    wide = x.new_empty(x.sizes, dtype=DType.float64)
    return convert((_open_unit(wide).log() / wide.new_full((), -p).log1p()).ceil(), x.dtype)


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """Returns the ends of the range in which the dtype can represent every integer."""
    if dtype.is_floating_point:
        return -(2 ** (dtype.finfo.nmant + 1)), 2 ** (dtype.finfo.nmant + 1)
    return int(dtype.limits[0]), int(dtype.limits[1])


@_draws("random.from")
def _integers(x: Tensor, low: Any, high: Any) -> Tensor:
    least, most = _whole_numbers(x.dtype)
    low, high = size_of(low), most + 1 if high is None else size_of(high)
    require(lt(low, high), "random integers need low below high, but got {} and {}", low, high, error=ArgumentError)
    if isinstance(high - low, int) and (high - low >= 2**63 or low < least or high - 1 > most):
        raise NotTranslated
    if x.dtype is not DType.int64:
        message = "{} cannot hold every integer from {} to {}"
        require(all_of(ge(low, least), le(high - 1, most)), message, x.dtype, low, high - 1, error=ArgumentError)
    return convert(add(floored_rest(_bits(x.sizes), high - low), low), x.dtype)


@_draws("random.default", "random.to")
def _integers_from_zero(x: Tensor, high: Any = None) -> Tensor:
    return _bits(x.sizes) & (2**63 - 1) if high is None and x.dtype is DType.int64 else _integers(x, 0, high)


def _define_factories(name: str, draw: Translation) -> None:
    _draws(name)(lambda size, **options: draw(ours("empty")(size, **options)))
    _draws(f"{name}_like")(lambda x, **options: draw(ours("empty_like")(x, **options)))


_define_factories("rand", _rand)
_define_factories("randn", _normal)


@_draws("randint")
def _randint(*args: Any, dtype: DType | None = None, **options: Any) -> Tensor:
    *_, low, high, size = 0, *args
    return _integers(ours("empty")(size, dtype=dtype or DType.int64, **options), low, high)


@_draws("randint_like")
def _randint_like(x: Tensor, *bounds: Any, **options: Any) -> Tensor:
    *_, low, high = 0, *bounds
    if isinstance(high, Tensor) and high.ndim > 0:
        raise NotTranslated
    return _integers(ours("empty_like")(x, **options), low, high.item() if isinstance(high, Tensor) else high)


@_draws("randperm")
def _randperm(n: Any, dtype: DType | None = None, **options: Any) -> Tensor:
    x = ours("empty")([n], dtype=dtype or DType.int64, **options)
    if x.dtype is not DType.int64:
        fits = le(x.sizes[0] - 1, _whole_numbers(x.dtype)[1])
        require(fits, "{} cannot hold a permutation of {} numbers", x.dtype, x.sizes[0], error=ArgumentError)
    return convert(_bits(x.sizes).argsort(), x.dtype)


@_draws("bernoulli")
def _bernoulli(x: Tensor, p: Any = 0.5) -> Tensor:
    if not isinstance(p, Tensor):
        _require_probability("bernoulli", p)
        return convert(_happens(x.sizes, p, DType.float64), x.dtype)
    require_floating("bernoulli", p)
    require_broadcasts_to(p.sizes, x.sizes, "a tensor of probabilities")
    CheckAll.operator((p >= 0) & (p <= 1), "every probability of bernoulli must lie between 0 and 1")
    return convert(_happens(x.sizes, convert(p, p.dtype.arithmetic), p.dtype.arithmetic), x.dtype)


_draws("bernoulli.default")(lambda p: _bernoulli(p, p))


@_draws("multinomial")
def _multinomial(x: Tensor, count: Any, replacement: bool = False) -> Tensor:
    require_floating("multinomial", x)
    require(1 <= x.ndim <= 2, "multinomial needs a vector or a matrix of weights, not shape {}", x.sizes)
    count, choices = size_of(count), x.sizes[-1]
    fits = all_of(gt(count, 0), gt(choices, 0), replacement or le(count, choices))
    require(fits, "multinomial cannot draw {} of {} choices, with replacement={}", count, choices, replacement)
    weights = convert(x.detach(), x.dtype.arithmetic)
    peak = weights.amax(-1, True)
    CheckAll.operator((weights >= 0) & (weights < math.inf), "multinomial got a weight that is inf, nan or negative")
    CheckAll.operator(peak > 0, "multinomial got weights that are all zero")
    if replacement and count != 1:
        ends = convert(weights, DType.float64).cumsum(-1)
        points = _unit((*x.sizes[:-1], count), DType.float64) * ends.narrow(-1, choices - 1, 1)
        return ours("searchsorted")(ends, points, right=True)
    # A race, in which each choice arrives after an exponential wait. Those of weight zero never do.
    speeds = weights / peak / _exponential(weights)
    return speeds.argmax(-1, True) if count == 1 else speeds.topk(count).indices


def _scaled_where(x: Tensor, keeps: Tensor, p: float) -> Tensor:
    """Applies dropout as a product, as PyTorch does, so that a NaN that is dropped stays NaN."""
    require_floating("dropout", x)
    return in_floats(x, lambda x: x * where(keeps, x.new_full((), 0 if p == 1 else 1 / (1 - p)), 0))


def _alpha_dropped(x: Tensor, keeps: Tensor, p: float) -> Tensor:
    """Dropped elements take the floor of SELU, and an affine map restores the mean and the variance."""
    if p == 1:
        return _scaled_where(x, keeps, p)
    require_floating("dropout", x)
    floor = -1.7580993408473766
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5
    return in_floats(x, lambda x: (x * keeps + where(keeps, 0, x.new_full((), floor)) - p * floor) * scale)


def _dropout(apply: Translation, x: Tensor, p: float, train: bool, by_channel: bool = False) -> Tensor:
    _require_probability("dropout", p)
    if not (train and p):
        return x
    require(not by_channel or x.ndim >= 2, "dropout of channels needs at least two axes, not shape {}", x.sizes)
    sizes = (*x.sizes[:2], *[1] * (x.ndim - 2)) if by_channel else x.sizes
    return apply(x, ~_happens(sizes, p), p)


for _name, _apply in ("dropout", _scaled_where), ("alpha_dropout", _alpha_dropped):
    TRANSLATIONS[_name] = partial(_dropout, _apply)
    TRANSLATIONS[f"feature_{_name}"] = partial(_dropout, _apply, by_channel=True)


@translates("native_dropout")
def _dropout_and_mask(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), x.new_ones(x.sizes, dtype=DType.bool)
    _require_probability("dropout", p)
    keeps = ~_happens(x.sizes, p)
    return _scaled_where(x, keeps, p), keeps


@translates("rrelu")
def _rrelu(x: Tensor, low: Any = 1 / 8, high: Any = 1 / 3, training: bool = False, generator: object = None) -> Tensor:
    if generator is not None:
        raise NotTranslated
    require(low <= high, "rrelu needs lower <= upper, but got {} and {}", low, high, error=ArgumentError)
    return where(x > 0, x, x * _uniform(x, low, high)) if training else x.leaky_relu((low + high) / 2)
