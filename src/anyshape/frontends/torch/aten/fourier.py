"""`torch.fft`, spectrograms and their windows. PyTorch runs what is declined, and raises its own errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from anyshape.frontends.torch.aten.complex import COMPLEX_TRANSLATIONS, Pairs
from anyshape.frontends.torch.aten.table import TRANSLATIONS, NotTranslated, Translation, ours, size_of, translates
from anyshape.ops.assertions import CheckAll
from anyshape.ops.fourier import Dft, InverseRealDft, RealDft, frequencies_of
from anyshape.ops.rules import axis_of
from anyshape.ops.views import Slice
from anyshape.ops.windows import OverlapAdd, Pad, Regroup
from anyshape.shapes import Size, decide, eq, ge, gt, minimum, require
from anyshape.tensor import DType, Tensor

Signal = Tensor | Pairs


def _decline_unless(*conditions: object) -> None:
    if not all(conditions):
        raise NotTranslated


def _parts_of(x: Signal) -> list[Tensor]:
    """A GPU has no kernel of ours, and PyTorch's is quicker than a matmul."""
    parts = [x.real, x.imag] if isinstance(x, Pairs) else [x]
    is_on_gpu = parts[0]._traced.tracer.graph.is_on_gpu
    _decline_unless(parts[0].dtype in (DType.float32, DType.float64), parts[0].ndim, not is_on_gpu)
    return parts


def _resized(x: Tensor, length: Size) -> Tensor:
    return x if x.sizes[-1] == length else Pad.operator(x, [0], [length], 0)


def _transform(form: str, x: Signal, n: Any = None, dim: int = -1, norm: str | None = None) -> Signal:
    parts, is_inverse = _parts_of(x), form.startswith("i")
    _decline_unless(norm in (None, "backward", "forward", "ortho"), form != "rfft" or len(parts) == 1)
    axis = axis_of(dim, parts[0].ndim)
    given = parts[0].sizes[axis]
    length = size_of(n) if n is not None else 2 * (given - 1) if form == "irfft" else given
    require(gt(length, 0), f"{form} needs at least one data point, not {{}}", length)
    parts = [_resized(part.movedim(axis, -1), frequencies_of(length) if form == "irfft" else length) for part in parts]
    if norm == "ortho" or (norm == "forward") != is_inverse:
        count = parts[0].new_full((), length)
        parts = [part * (count.rsqrt() if norm == "ortho" else 1 / count) for part in parts]
    if form == "rfft":
        return Pairs(RealDft.operator(*parts).movedim(-2, axis))
    real, imag = parts if parts[1:] else (parts[0], parts[0].new_zeros(parts[0].sizes))
    if form == "irfft":
        return InverseRealDft.operator(real, imag, length).movedim(-1, axis)
    return Pairs(Dft.operator(real.movedim(-1, axis), imag.movedim(-1, axis), is_inverse, axis - real.ndim))


def _over_axes(form: str, default: Any, x: Signal, s: Any = None, dim: Any = None, norm: str | None = None) -> Signal:
    """Transforms several axes. A real signal's transform along the last of them comes first, or its inverse last."""
    rank, dim = _parts_of(x)[0].ndim, default if dim is None else dim
    axes = [axis_of(axis, rank) for axis in (range(-(rank if s is None else len(s)), 0) if dim is None else dim)]
    lengths: Sequence[Any] = [None] * len(axes) if s is None else s
    _decline_unless(0 < len(axes) == len(set(axes)) == len(lengths), all(n is None or n != -1 for n in lengths))
    forms = [*[form.replace("r", "")] * (len(axes) - 1), form]
    for own, n, axis in list(zip(forms, lengths, axes, strict=True))[:: 1 if form == "irfft" else -1]:
        x = _transform(own, x, n, axis, norm)
    return x


def _frame_window(like: Tensor, size: int, hop: int, length: int | None, window: Any) -> Tensor:
    """Returns the window in the middle of a whole frame."""
    length = size if length is None else length
    _decline_unless(all(isinstance(x, int) for x in (size, hop, length)) and hop > 0 and 0 < length <= size)
    window = like.new_ones([length]) if window is None else window
    _decline_unless(isinstance(window, Tensor) and window.ndim == 1 and window.dtype is like.dtype)
    require(eq(window.sizes[0], length), "a window of shape {} does not have the length {}", window.sizes, length)
    return window if length == size else Pad.operator(window, [(size - length) // 2], [size], 0)


@translates("stft.default")
def _stft(
    x: Tensor, size: int, hop: int | None = None, length: int | None = None, window: Any = None,
    normalized: bool = False, onesided: bool | None = None, as_complex: bool | None = None, aligned: bool | None = None,
) -> Signal:  # fmt: skip
    _decline_unless(_parts_of(x)[0].ndim <= 2, as_complex is not None, not aligned)
    hop = size // 4 if hop is None else hop
    window = _frame_window(x, size, hop, length, window)
    require(ge(x.sizes[-1], size), "stft cannot fit a frame of {} in shape {}", size, x.sizes)
    form, norm = "fft" if onesided is False else "rfft", "ortho" if normalized else None
    spectra = _transform(form, x.unfold(-1, size, hop) * window, norm=norm)
    assert isinstance(spectra, Pairs)
    parts = spectra.parts.transpose(-2, -3)
    return Pairs(parts) if as_complex else parts


def _istft(
    x: Signal, size: int, hop: int | None = None, window_length: int | None = None, window: Any = None,
    center: bool = True, normalized: bool = False, onesided: bool | None = None, length: Any = None,
    as_complex: bool = False,
) -> Tensor:  # fmt: skip
    real = _parts_of(x)[0]
    _decline_unless(isinstance(x, Pairs), real.ndim in (2, 3), not as_complex, size > 1)
    hop = size // 4 if hop is None else hop
    window, (rows, count) = _frame_window(real, size, hop, window_length, window), real.sizes[-2:]
    _decline_unless(hop <= (window_length or size))
    is_onesided = not decide(eq(rows, size)) if onesided is None else onesided
    require(eq(rows, size // 2 + 1 if is_onesided else size), "istft of {} points cannot take {} rows", size, rows)
    for each in real.sizes:
        require(gt(each, 0), "istft cannot take the empty shape {}", real.sizes)
    frames = _transform("irfft", x, size, -2, "ortho" if normalized else None)
    assert isinstance(frames, Tensor)
    whole, start = size + hop * (count - 1), size // 2 if center else 0
    wanted = whole - 2 * start if length is None else size_of(length)
    require(gt(wanted, 0), "istft cannot give a signal of length {}", wanted)

    def overlapped(frames: Tensor) -> Tensor:
        """Adds whole hops at a time, whose samples are adjacent."""
        batch, hops = frames.sizes[:-2], -(-size // hop)
        pieces = Regroup.operator(_resized(frames, hops * hop), (*batch, count, hops, hop))
        sums = OverlapAdd.operator(pieces, len(batch), count + hops - 1, 1, 1)
        signal = Regroup.operator(sums, (*batch, (count + hops - 1) * hop))
        return Slice.operator(signal, len(batch), start, minimum(wanted, whole - start), 1)

    envelope = overlapped((window * window).expand([count, size]))
    CheckAll.operator(~(envelope < 1e-11), "istft cannot invert: the windows overlap and add to zero somewhere")
    return _resized(overlapped(frames.mT * window) / envelope, wanted)


def _window(formula: Translation, length: Any, periodic: bool = True, *constants: float, **options: Any) -> Tensor:
    """`formula` takes the positions, as fractions of the window's span."""
    dtype = options.pop("dtype", None) or DType.float32
    _decline_unless(dtype in (DType.float32, DType.float64))
    require(ge(size_of(length), 0), "a window cannot have the length {}", size_of(length))
    positions = ours("arange")(length, dtype=DType.float64, **options)
    count = positions.new_full((), size_of(length))
    return ours("where")(count == 1, 1, formula(positions / (count - int(not periodic)), *constants)).to(dtype)


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * (x * (2 * math.pi)).cos()


_WINDOWS: dict[str, Translation] = {
    "hann": lambda x: _hamming(x, 0.5, 0.5),
    "hamming": _hamming,
    "blackman": lambda x: _hamming(x, 0.42, 0.5) + 0.08 * (x * (4 * math.pi)).cos(),
    "bartlett": lambda x: 1 - abs(x * 2 - 1),
}
TRANSLATIONS.update({f"{name}_window": partial(_window, formula) for name, formula in _WINDOWS.items()})
COMPLEX_TRANSLATIONS["istft"] = _istft
for _form in ("fft", "ifft", "rfft", "irfft"):
    for _table in (TRANSLATIONS, COMPLEX_TRANSLATIONS):
        _table[f"fft_{_form}"] = partial(_transform, _form)
        _table[f"fft_{_form}n"] = partial(_over_axes, _form, None)
        _table[f"fft_{_form}2"] = partial(_over_axes, _form, (-2, -1))
