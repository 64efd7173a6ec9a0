"""The operators on complex numbers that rotary embeddings and spectrograms use. PyTorch runs the others."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from anyshape.frontends.torch.aten.table import NotTranslated, Translation, ours
from anyshape.frontends.torch.tensors import TORCH_DTYPES
from anyshape.ops.rules import axis_of, broadcast, require_floating, require_same_dtype
from anyshape.shapes import eq, require
from anyshape.tensor import DType, Tensor, result_type


@dataclass
class Pairs:
    """A complex tensor as a real one with one more axis, last, for the real and the imaginary part."""

    parts: Tensor

    @property
    def real(self) -> Tensor:
        return self.parts.select(-1, 0)

    @property
    def imag(self) -> Tensor:
        return self.parts.select(-1, 1)

    def axis(self, dim: int, added: int = 0) -> int:
        if self.parts.ndim + added == 1:  # PyTorch gives a scalar one axis, which here would be that of its parts.
            raise NotTranslated
        return axis_of(dim, self.parts.ndim - 1 + added)


def _joined(real: Tensor, imaginary: Tensor) -> Pairs:
    require_floating("complex", real)
    require_same_dtype("complex", real, imaginary)
    sizes = broadcast(real.sizes, imaginary.sizes)
    return Pairs(ours("stack")([real.expand(sizes), imaginary.expand(sizes)], -1))


def _view_as_complex(x: Tensor) -> Pairs:
    require_floating("view_as_complex", x)
    require(x.ndim > 0 and eq(x.sizes[-1], 2), "view_as_complex needs a last axis of size 2, not shape {}", x.sizes)
    return Pairs(x.view(x.sizes))


def _polar(length: Tensor, angle: Tensor) -> Pairs:
    require_same_dtype("polar", length, angle)
    require_floating("polar", length)
    return _joined(length * angle.cos(), length * angle.sin())


def _product(x: Any, other: Any) -> Pairs:
    if not isinstance(x, Pairs):
        x, other = other, x
    if not isinstance(x, Pairs) or isinstance(other, complex):
        raise NotTranslated
    a, b = x.real, x.imag
    # A real factor has an imaginary part of zero, which makes NaN of an infinity.
    c, d = (other.real, other.imag) if isinstance(other, Pairs) else (other, 0)
    if result_type((a, c)) is not a.dtype or (isinstance(c, Tensor) and c.dtype is not a.dtype):
        raise NotTranslated
    return _joined(a * c - b * d, a * d + b * c)


def _magnitude(x: Pairs) -> Tensor:
    if x.parts.dtype is not DType.float32:
        raise NotTranslated
    is_zero = (x.real == 0) & (x.imag == 0)  # There the gradient is zero, where hypot's is NaN.
    return ours("where")(is_zero, 0, hypot_in_float64(ours("where")(is_zero, 1, x.real), x.imag))


def _combined(name: str, x: Pairs, other: Any, alpha: Any = None) -> Pairs:
    if not isinstance(other, Pairs) or other.parts.dtype is not x.parts.dtype or alpha is not None:
        raise NotTranslated
    return Pairs(ours(name)(x.parts, other.parts))


def hypot_in_float64(x: Tensor, other: Tensor) -> Tensor:
    """Returns `hypot` of float32 or narrower tensors, whose squares cannot overflow in float64."""
    a, b = x.double(), other.double()
    return ours("where")(a.isinf() | b.isinf(), float("inf"), (a * a + b * b).sqrt()).to(result_type((x, other)))


def _of_pairs(translation: Translation) -> Translation:
    def checked(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Pairs):
            raise NotTranslated
        return translation(x, *args, **kwargs)

    return checked


def _moved(x: Pairs, dtype: object = None, non_blocking: bool = False, **options: Any) -> Pairs:
    if dtype not in (None, TORCH_DTYPES[x.parts.dtype].to_complex()):
        raise NotTranslated
    return Pairs(x.parts.to(**options).view(x.parts.sizes))


def item_of_pairs(x: Pairs, key: Any) -> Pairs:
    key = key if isinstance(key, tuple) else (key,)
    return Pairs(x.parts[(*key, *([] if any(part is ... for part in key) else [...]), slice(None))])


_OF_PAIRS: dict[str, Translation] = {
    "view_as_real": lambda x: x.parts.view(x.parts.sizes),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "abs": _magnitude,
    "angle": lambda x: x.imag.atan2(x.real),
    "neg": lambda x: Pairs(-x.parts),
    "add.Tensor": partial(_combined, "add"),
    "sub.Tensor": partial(_combined, "sub"),
    "permute": lambda x, axes: Pairs(x.parts.permute([*map(x.axis, axes), x.parts.ndim - 1])),
    "select.int": lambda x, dim, index: Pairs(x.parts.select(x.axis(dim), index)),
    "clone": lambda x: Pairs(x.parts.clone()),
    "to.dtype_layout": _moved,
    "unsqueeze": lambda x, dim: Pairs(x.parts.unsqueeze(x.axis(dim, 1))),
    "transpose.int": lambda x, one, other: Pairs(x.parts.transpose(x.axis(one), x.axis(other))),
    "view.default": lambda x, sizes: Pairs(x.parts.view([*sizes, 2])),
    "reshape": lambda x, sizes: Pairs(x.parts.reshape([*sizes, 2])),
}
COMPLEX_TRANSLATIONS: dict[str, Translation] = {
    "complex": _joined,
    "polar": _polar,
    "view_as_complex": _view_as_complex,
    "mul": _product,
    **{key: _of_pairs(translation) for key, translation in _OF_PAIRS.items()},
}
MAKE_COMPLEX = frozenset({"aten::complex", "aten::polar", "aten::view_as_complex"})
