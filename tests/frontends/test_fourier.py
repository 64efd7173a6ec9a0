"""Fourier transforms are native at every length, and so are spectrograms and their windows."""

import numpy as np
import pytest
import torch
from torch import fft

import anyshape
from anyshape.backends.llvm.target import runnable_targets
from anyshape.ops import PRIMITIVES
from anyshape.ops.fourier import Dft, InverseRealDft, RealDft


def assert_near(results, expected):
    """Each element is a sum of all the others, so its error is in proportion to the largest."""
    for ours, theirs in zip(results, expected, strict=True):
        tolerance = 16 * torch.finfo(theirs.dtype).eps * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_native(function, calls, oracle=None):
    fast = anyshape.compile(function, strict=True)
    for args in calls:
        assert_near(fast(*args), (oracle or function)(*args))
    assert (len(fast.programs), fast.fallbacks) == (1, [])
    return fast


@pytest.mark.parametrize(
    ("target", "dtype"), [*((name, torch.float32) for name in runnable_targets()), ("", torch.float64)], ids=str
)
def test_one_program_transforms_any_length(target, dtype, monkeypatch):
    def transforms(x, y):
        z = torch.complex(x, y)
        return fft.fft(z), fft.ifft(z), fft.rfft(x), fft.irfft(z, x.shape[1]), fft.ifft(z.T, dim=0)

    def in_long_double(x, y):
        """On Intel's processors, eager's own error at a length of 34 is ten times ours."""
        z = torch.complex(x, y).numpy().astype(np.clongdouble)
        exact = (
            np.fft.fft(z),
            np.fft.ifft(z),
            np.fft.rfft(z.real),
            np.fft.irfft(z, x.shape[1]),
            np.fft.ifft(z.T, axis=0),
        )
        return [torch.from_numpy(one.astype(complex if one.dtype.kind == "c" else float)) for one in exact]

    monkeypatch.setenv("ANYSHAPE_CPU_TARGET", target)
    lengths = [9, *range(1, 70), 127, 128, 129, 400, 441, 1009, 1024, 2018, 44100]
    calls = [torch.randn(2, rows, n, dtype=dtype).unbind() for n in lengths for rows in (1, 19)]
    assert_native(transforms, calls, in_long_double if dtype is torch.float64 else None)


def test_lengths_axes_and_norms():
    def transforms(x):
        return (
            fft.rfft(x, 22, 1, "ortho"), fft.ifft(x, 6, 0, "forward"), fft.irfft(x, 15), fft.fft(x, 1, norm="forward"),
            fft.irfft2(fft.rfft2(x, (4, 8)) * 2), fft.fftn(x, (3, 2)).real,
        )  # fmt: skip

    assert_native(transforms, [(torch.randn(shape),) for shape in ((2, 5, 7), (7, 30, 3), (1, 1, 1), (9, 13, 18))])


def test_a_spectrogram_is_saved_whole(tmp_path):
    def audio(x):
        options = {"n_fft": 40, "hop_length": 12, "win_length": 33, "window": torch.hamming_window(33)}
        frames = torch.stft(x, **options, normalized=True, return_complex=True)
        louder = frames + torch.polar(frames.abs(), frames.angle())
        both_sides = torch.stft(x[0], **options, center=False, onesided=False, return_complex=True)
        return frames.abs(), torch.istft(louder, **options, length=x.shape[1]), torch.istft(both_sides, **options)

    anyshape.save(assert_native(audio, [(torch.randn(2, 300),), (torch.randn(1, 77),)]), tmp_path / "audio")
    x = torch.randn(3, 131)
    assert_near(map(torch.as_tensor, anyshape.load(tmp_path / "audio")(x)), audio(x))


def test_windows_of_any_length():
    def windows(x):
        kinds = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
        return [kind(x.shape[0], periodic) for kind in kinds for periodic in (True, False)]

    assert_native(windows, [(torch.ones(n),) for n in (9, 1, 2, 64)])


def test_gradients():
    def gradient(function, x):
        return torch.autograd.grad(function(x := x.clone().requires_grad_()).sin().sum(), x)

    def filtered(x):
        return fft.irfft(fft.rfft(x) * x[:, :1] * fft.ifft(x)[:, :1], x.shape[1])

    fast = anyshape.compile(filtered, strict=True)
    for x in torch.randn(2, 6, dtype=torch.float64), torch.randn(3, 11, dtype=torch.float64):
        torch.testing.assert_close(gradient(fast, x), gradient(filtered, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fft.irfft(x[:, :1]),
        lambda x: torch.stft(x, 64, window=torch.ones(64), center=False, return_complex=True),
        lambda x: torch.istft(torch.complex(x, x), 8, 4, window=torch.hann_window(8), center=False),
    ],
)
def test_what_eager_refuses_is_refused(function):
    for each in function, anyshape.compile(function):
        with pytest.raises(RuntimeError):
            each(torch.randn(5, 9))


@pytest.mark.parametrize("length", [6, 7])
def test_the_references_and_the_matmuls_for_a_gpu_are_eagers(length):
    z = torch.randn(2, length, dtype=torch.complex64)
    half = z[:, : length // 2 + 1]
    for kind, args, expected in [
        (Dft, (z.real, z.imag, False, -1), torch.view_as_real(fft.fft(z))),
        (Dft, (z.real, z.imag, True, -2), torch.view_as_real(fft.ifft(z, dim=-2, norm="forward"))),
        (RealDft, (z.real,), torch.view_as_real(fft.rfft(z.real))),
        (InverseRealDft, (half.real, half.imag, length), fft.irfft(half, length, norm="forward")),
    ]:
        ours = [anyshape.tensor(x) if isinstance(x, torch.Tensor) else x for x in args]
        results = kind.operator(*ours), PRIMITIVES[kind.operator].decompose(*ours)
        assert_near([torch.tensor(x.numpy()) for x in results], [expected] * 2)
