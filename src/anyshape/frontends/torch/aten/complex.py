"""Complex tensors as pairs of real numbers, and the operators that make, convert and rearrange them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, Translation, ours
from anyshape.frontends.torch.tensors import PART_DTYPES
from anyshape.ops.rules import axis_of, broadcast, require_floating, require_same_dtype
from anyshape.shapes import SymFloat, SymInt, eq, require
from anyshape.tensor import DType, Tensor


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

    def axes(self, dims: Any) -> list[int]:
        """No axes at all stand for every one."""
        return [self.axis(dim) for dim in dims or range(max(self.parts.ndim - 1, 1))]

    def copy_of_view(self, value: Tensor) -> Pairs:
        """Wraps new parts that eager code may have as a view of this tensor, such as its conjugate."""
        tracer = value._traced.tracer
        tracer.alias_of(value).storage.may_be_view_of(tracer.alias_of(self.parts).storage)
        return Pairs(value)


def joined(real: Tensor, imaginary: Tensor) -> Pairs:
    require_floating("complex", real)
    require_same_dtype("complex", real, imaginary)
    sizes = broadcast(real.sizes, imaginary.sizes)
    return Pairs(ours("stack")([real.expand(sizes), imaginary.expand(sizes)], -1))


def parts_of(x: Any, dtype: DType) -> tuple[Tensor, Tensor]:
    """Returns the real and the imaginary part of any tensor or number."""
    if isinstance(x, Pairs):
        return x.real.to(dtype), x.imag.to(dtype)
    if isinstance(x, Tensor):
        return x.to(dtype), ours("zeros")((), dtype=dtype)
    if not isinstance(x, int | float | complex | SymInt | SymFloat):
        raise NotTranslated
    numbers = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    real, imaginary = (ours("full")((), number, dtype=DType.float64).to(dtype) for number in numbers)
    return real, imaginary


def of_pairs(translation: Translation) -> Translation:
    def checked(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Pairs):
            raise NotTranslated
        return translation(x, *args, **kwargs)

    return checked


def _view_as_complex(x: Tensor) -> Pairs:
    if not isinstance(x, Tensor):
        raise NotTranslated
    require_floating("view_as_complex", x)
    require(x.ndim > 0 and eq(x.sizes[-1], 2), "view_as_complex needs a last axis of size 2, not shape {}", x.sizes)
    return Pairs(x.view(x.sizes))


def _dtype_of_parts(dtype: object, like: Any = None) -> DType:
    if dtype is None and isinstance(like, Pairs):
        return like.parts.dtype
    if dtype not in PART_DTYPES:
        raise NotTranslated
    return PART_DTYPES[dtype]


def _converted(x: Any, dtype: object = None, non_blocking: bool = False, copy: bool = False, **options: Any) -> Pairs:
    wanted = _dtype_of_parts(dtype, x)
    parts = x.parts if isinstance(x, Pairs) else joined(*parts_of(x, wanted)).parts
    return Pairs(parts.to(dtype=wanted, copy=copy, **options))


def _converted_like(x: Any, other: Any, non_blocking: bool = False, copy: bool = False) -> Pairs:
    if not isinstance(other, Pairs):
        raise NotTranslated
    return _converted(x, next(key for key, own in PART_DTYPES.items() if own is other.parts.dtype), copy=copy)


def _filled(value: int, like: Any, sizes: Any = None, dtype: object = None, **options: Any) -> Pairs | Tensor:
    if sizes is None:
        sizes = (like.real if isinstance(like, Pairs) else like).shape
    if isinstance(dtype, DType):
        return ours("full")(sizes, value, dtype=dtype, **options)
    real = ours("full")(sizes, value, dtype=_dtype_of_parts(dtype, like), **options)
    return joined(real, real.new_zeros(()))


def _key_of_parts(key: Any) -> tuple[Any, ...]:
    key = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Pairs) for part in key):
        raise UnsupportedError("a complex tensor cannot be an index")
    return (*key, *([] if any(part is ... for part in key) else [...]), slice(None))


def _set_item(x: Pairs, key: Any, value: Any) -> None:
    key = _key_of_parts(key)
    if not isinstance(value, Pairs):
        # PyTorch converts a tensor only for some kinds of index.
        is_plain = all(part is None or part is ... or isinstance(part, int | SymInt | slice) for part in key)
        if not isinstance(value, int | float | complex | SymInt | SymFloat) and not (
            is_plain and isinstance(value, Tensor)
        ):
            raise UnsupportedError("this assignment to elements of a complex tensor is not supported")
        value = joined(*parts_of(value, x.parts.dtype))
    x.parts[key] = value.parts


def _copy(x: Pairs, source: Any, non_blocking: bool = False) -> Pairs:
    source = source if isinstance(source, Pairs) else joined(*parts_of(source, x.parts.dtype))
    return Pairs(x.parts.copy_(source.parts.expand(x.parts.sizes)))


def _contiguous(x: Pairs, memory_format: Any = torch.contiguous_format) -> Pairs:
    if memory_format is not torch.contiguous_format:
        raise UnsupportedError(f"a complex tensor in {memory_format} is not supported")
    return Pairs(x.parts.contiguous())


def _along(name: str, default: int, x: Pairs, *args: Any, position: int = 0) -> Any:
    """Applies an operator to the parts. Its axis is at this position among the other arguments."""
    dim = args[position] if args[position:] else default
    result = TRANSLATIONS[name](x.parts, *args[:position], x.axis(dim), *args[position + 1 :])
    return Pairs(result) if isinstance(result, Tensor) else list(map(Pairs, result))


def _concatenated(name: str, pieces: list[Any], dim: int = 0) -> Pairs:
    if not all(isinstance(x, Pairs) and x.parts.ndim == pieces[0].parts.ndim for x in pieces):
        raise NotTranslated
    return Pairs(ours(name)([x.parts for x in pieces], pieces[0].axis(dim, name == "stack")))


def _transposed(is_one_matrix: bool, x: Pairs) -> Pairs:
    if x.parts.ndim < 3 or (is_one_matrix and x.parts.ndim > 3):
        raise NotTranslated
    return Pairs(x.parts.transpose(-2, -3))


def _flatten(x: Pairs, start: int = 0, end: int = -1) -> Pairs:
    return Pairs(TRANSLATIONS["flatten.using_ints"](x.parts, x.axis(start), x.axis(end)))


def _pad(x: Pairs, amounts: list[Any], mode: str = "constant", value: Any = None) -> Pairs:
    if mode != "constant" or not (value is None or (type(value) in (int, float) and value == 0)):
        raise NotTranslated
    return Pairs(x.parts.pad([0, 0, *amounts]))


def _roll(x: Pairs, shifts: Any, dims: Any = ()) -> Pairs:
    if not dims:
        raise NotTranslated
    return Pairs(x.parts.roll(shifts, x.axes(dims)))


def _centred(sign: int, x: Pairs, dims: Any = None) -> Pairs:
    if dims is not None and not dims:
        raise NotTranslated
    return _roll(x, [sign * (x.parts.shape[axis] // 2) for axis in x.axes(dims)], x.axes(dims))


_OF_PAIRS: dict[str, Translation] = {
    "view_as_real": lambda x: x.parts.view(x.parts.sizes),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "clone": lambda x: Pairs(x.parts.clone()),
    "lift_fresh": lambda x: Pairs(x.parts.clone()),
    "detach": lambda x: Pairs(x.parts.detach()),
    "resolve_conj": lambda x: x.copy_of_view(x.parts.clone()),
    "copy_": _copy,
    "permute": lambda x, axes: Pairs(x.parts.permute([*map(x.axis, axes), x.parts.ndim - 1])),
    "transpose.int": lambda x, one, other: Pairs(x.parts.transpose(x.axis(one), x.axis(other))),
    "mT": partial(_transposed, False),
    "t": partial(_transposed, True),
    "numpy_T": partial(_transposed, True),
    "unsqueeze": lambda x, dim: Pairs(x.parts.unsqueeze(x.axis(dim, 1))),
    "view.default": lambda x, sizes: Pairs(x.parts.view([*sizes, 2])),
    "reshape": lambda x, sizes: Pairs(x.parts.reshape([*sizes, 2])),
    "expand": lambda x, sizes, implicit=False: Pairs(x.parts.expand([*sizes, 2])),
    "flatten.using_ints": _flatten,
    "flip": lambda x, dims: Pairs(x.parts.flip([*map(x.axis, dims)])),
    "roll": _roll,
    "fft_fftshift": partial(_centred, 1),
    "fft_ifftshift": partial(_centred, -1),
    "pad": _pad,
    "select.int": partial(_along, "select", 0),
    "slice.Tensor": partial(_along, "slice", 0),
    "squeeze.dim": partial(_along, "squeeze", 0),
    "unbind.int": partial(_along, "unbind", 0),
    "unflatten.int": partial(_along, "unflatten", 0),
    "narrow.default": partial(_along, "narrow.default", 0),
    "index_select.default": partial(_along, "index_select", 0),
    **{name: partial(_along, name, 0, position=1) for name in ("chunk", "split.Tensor", "split_with_sizes")},
}
COMPLEX_TRANSLATIONS: dict[str, Translation] = {
    "complex": joined,
    "view_as_complex": _view_as_complex,
    "to.dtype": _converted,
    "to.dtype_layout": _converted,
    "to.device": lambda x, device, *args: _converted(x, *args, device=device),
    "to.other": _converted_like,
    "type_as": _converted_like,
    "cat.default": partial(_concatenated, "cat"),
    "stack": partial(_concatenated, "stack"),
    **{key: of_pairs(translation) for key, translation in _OF_PAIRS.items()},
}
for _name, _value in ("zeros", 0), ("ones", 1), ("empty", 0):
    COMPLEX_TRANSLATIONS[_name] = partial(_filled, _value, None)
    COMPLEX_TRANSLATIONS[f"{_name}_like"] = COMPLEX_TRANSLATIONS[f"new_{_name}"] = partial(_filled, _value)
# PyTorch's bindings would answer these methods before its dispatcher.
COMPLEX_METHODS: dict[str, Translation] = {
    "__getitem__": lambda x, key: Pairs(x.parts[_key_of_parts(key)]),
    "__setitem__": _set_item,
    "contiguous": _contiguous,
}
MAKE_COMPLEX = frozenset({"aten::complex", "aten::polar", "aten::view_as_complex"})
