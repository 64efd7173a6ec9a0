"""Complex arguments and weights compile, and what a program cannot do with them runs in Python."""

import copy
import itertools
from math import inf, nan

import pytest
import torch
from behaviour.comparing import like_eager
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import anyshape


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def assert_whole(fast):
    assert (len(fast.programs), fast.eager_calls, list(fast.fallbacks)) == (1, 0, [])


class Spectral(nn.Module):
    """A layer of a Fourier neural operator."""

    def __init__(self, dtype=torch.complex64):
        super().__init__()
        self.weight = nn.Parameter(numbers(3, 2, 4, dtype=dtype))

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        mixed = torch.zeros(x.shape[0], 2, x.shape[-1] // 2 + 1, dtype=self.weight.dtype, device=x.device)
        mixed[:, :, :4] = torch.einsum("bix,iox->box", spectrum[:, :, :4], self.weight)
        return torch.fft.irfft(mixed, n=x.shape[-1])


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 6)
        self.table = torch.polar(torch.ones(16, 3), torch.randn(16, 3))

    def forward(self, x):
        self.table = self.table.to(x.device)
        pairs = torch.view_as_complex(self.project(x).reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.table[: x.shape[1]].view(1, x.shape[1], 3)).flatten(2)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize(
    ("make", "shapes", "dtype"),
    [
        (lambda: Spectral(torch.complex128), [(2, 3, 16), (1, 3, 21), (3, 3, 9)], torch.float64),
        (Rotary, [(2, 5, 6), (3, 16, 6), (1, 1, 6)], torch.float32),
    ],
)
def test_a_model_with_complex_weights_is_whole_and_can_be_saved(make, shapes, dtype, tmp_path):
    fast, inputs = anyshape.compile(model := make()), [torch.randn(shape, dtype=dtype) for shape in shapes]
    for x in inputs:
        assert_close(fast(x), model(x))
    assert_whole(fast)
    anyshape.save(fast, tmp_path / "model")
    loaded = anyshape.load(tmp_path / "model")
    for x in inputs:
        assert_close(torch.from_numpy(loaded(x.numpy())), model(x))


def test_a_file_tells_apart_the_views_of_one_weight(tmp_path):
    weight = numbers(3, 3)
    views = [weight, weight.conj(), weight.T, weight.mH, torch._neg_view(weight)]

    def function(x):
        return [torch.view_as_real(x * view) for view in views]

    (fast := anyshape.compile(function))(x := torch.randn(3))
    anyshape.save(fast, tmp_path / "views")
    assert_close(anyshape.load(tmp_path / "views")(x), function(x))


def test_a_file_takes_and_returns_no_complex_tensors(tmp_path):
    weight = numbers(2)
    for function, x in (lambda z: z.abs(), weight), (lambda x: (x * weight.real, weight), torch.ones(2)):
        (fast := anyshape.compile(function))(x)
        with pytest.raises(anyshape.UnsupportedError, match="is complex, and a file has no such dtype"):
            anyshape.save(fast, tmp_path / "refused")
    (fast := anyshape.compile(lambda x: x * 2))(torch.ones(2, 2))
    anyshape.save(fast, tmp_path / "real")
    with pytest.raises(anyshape.UnsupportedError, match="complex64"):
        anyshape.load(tmp_path / "real")(weight)


@like_eager
def test_a_complex_weight_is_never_stale(compile):
    seen = []
    for size in 3, 40:  # A small weight is compared whole, and a large one is marked.
        layer, x = nn.Linear(size, size, bias=False, dtype=torch.complex64).requires_grad_(False), torch.randn(size)
        fast, weight = compile(lambda x, layer=layer: layer(x * (1 + 2j))), layer.weight
        array = numbers(size, size).numpy().copy()
        for change in [
            lambda w: None,
            lambda w: w.mul_(1j),
            lambda w: w.data.imag[1, 2].add_(5),
            lambda w: w.numpy().__setitem__((2, 0), 7j),
            lambda w, layer=layer: layer.load_state_dict({"weight": torch.randn_like(w)}),
            lambda w: setattr(w, "data", w.data.conj()),
            lambda w: w.data[0, 1].add_(3j),
            lambda w: setattr(w, "data", w.data.conj().T),
            lambda w: w.data[2, 1].add_(3j),
            lambda w, array=array: setattr(w, "data", torch.from_numpy(array)),
            lambda w, array=array: array.__setitem__((1, 0), 9j),
        ]:
            change(weight)
            seen += [fast(x), fast(x)]
        assert not getattr(fast, "eager_calls", 0)
    return seen


@like_eager
def test_a_weight_may_turn_from_complex_to_its_pairs_and_back(compile):
    weight = numbers(2)
    fast = compile(lambda x: x * weight)
    seen = [fast(torch.ones(2))]
    for view in torch.view_as_real, torch.view_as_complex, torch.Tensor.cdouble:
        weight.data = view(weight.data)
        seen += [fast(torch.ones(2)), fast(torch.ones(2))]
    return seen


def test_one_program_takes_spectrograms_of_any_shape_and_strides():
    window = torch.hann_window(16)

    def function(spectrogram):
        return torch.istft(spectrogram, 16, window=window)

    fast = anyshape.compile(function)
    for z in numbers(2, 9, 7), numbers(1, 5, 9).mT, numbers(3, 9, 12).conj(), numbers(4, 9, 8)[1:, :, ::2]:
        assert_close(fast(z), function(z))
    assert_whole(fast)


MATRIX, VECTOR = numbers(4, 4), numbers(4)


def written(z, r):
    out, masked = z.new_zeros(z.shape[0], 6), z.clone()
    out[:, :4], out[:, 4], out[:, 5] = z, r[:, 0], 2j
    out[:, 1:3] += z[:, :2]
    out[:, [0, 5]] = z[:, :2] * out[:, 4:]
    masked[r > 0] = 1j
    return out, masked, torch.empty_like(z).copy_(r).div_(VECTOR)


OPERATORS = {
    "pointwise": lambda z, r: (
        r - z + 1j, torch.add(1 - z, VECTOR, alpha=2), z / VECTOR, z / z.shape[1], r.double() * z, z**2, z.exp(),
        z.conj() * MATRIX.conj()[0], z.cdouble().abs(), torch.where(r > 0, z, 2), torch.arange(4) * 1j,
    ),
    "products": lambda z, r: (
        z @ MATRIX.mH, functional.linear(z, MATRIX, VECTOR), torch.einsum("bi,io,o->b", z, MATRIX, VECTOR),
        torch.bmm(z[None], MATRIX[None]), z.sum(0), z.mean(-1, keepdim=True),
    ),
    "arranging": lambda z, r: (
        torch.cat([z, r.type_as(z)], -1).chunk(2, -1), torch.stack([z, z.flip(-1)], -1), torch.fft.fftshift(z),
        torch.fft.ifftshift(z, 0), functional.pad(z, (1, 2)), z.T.flatten() * 1, VECTOR.expand(z.shape) * 1,
    ),
    "writes": written,
}  # fmt: skip


@pytest.mark.parametrize("family", OPERATORS)
def test_operators_on_complex_tensors_are_native(family):
    fast = anyshape.compile(function := OPERATORS[family])
    for z in numbers(3, 4), numbers(4, 5).mH, numbers(1, 4), numbers(0, 4):
        assert_close(fast(z, r := torch.randn(z.shape)), function(z, r), rtol=1e-4, atol=1e-5)
    assert_whole(fast)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic_has_eagers_infinities_and_nans(dtype):
    def function(a, b):
        return torch.view_as_real(torch.stack([a + b, a * b, a / b, a / b.real, a.exp(), a.abs().type_as(a)]))

    parts = [0, -0.0, 1.5, -2, 89, 1e30, 1e-30, inf, -inf, nan]
    values = torch.tensor([complex(*pair) for pair in itertools.product(parts, parts)], dtype=dtype)
    a, b = (x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))
    assert_close(anyshape.compile(function, strict=True)(a, b), function(a, b), equal_nan=True)


def test_training_reaches_complex_weights_and_arguments():
    class Model(Spectral):
        def forward(self, z):
            mixed = torch.einsum("bix,iox->box", z[..., :4] / self.weight[0, 0, 0], self.weight)
            return (mixed * z[:, :2, :1].conj().exp()).abs()

    fast, model = anyshape.compile(compiled := Model(), strict=True), copy.deepcopy(compiled)
    for source in numbers(2, 3, 6), numbers(3, 3, 5), numbers(4, 7, 3).mH:
        seen = []
        for function, own in (fast, compiled), (model, model):
            z = source.detach().requires_grad_()
            function(z[:]).square().mean().backward()
            seen.append((z.grad, own.weight.grad.clone()))
            torch.optim.SGD(own.parameters(), 1e-3).step()
        assert_close(*seen, rtol=1e-3, atol=1e-4)
    assert_whole(fast)


@like_eager
def test_hooks_and_second_derivatives_of_complex_tensors(compile):
    weight, z, seen = numbers(3).requires_grad_(), numbers(2, 3).requires_grad_(), []
    weight.register_hook(seen.append)
    result = compile(lambda z: z * weight * z.conj())(z * 1j)
    first = torch.autograd.grad(result, [weight, z], numbers(2, 3), create_graph=True)
    sum(x.abs().sum() for x in first).backward()
    return seen, first, weight.grad, z.grad


@like_eager
def test_a_backward_refuses_a_complex_weight_that_has_changed(compile):
    weight, x = numbers(3), torch.randn(3, requires_grad=True)
    fast = compile(lambda x: (x * x * weight).abs().sum())
    fast(x).backward()
    loss = fast(x)
    weight.mul_(2j)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    return x.grad


@like_eager
def test_writes_and_views_reach_the_callers_complex_tensors(compile):
    weight, seen = numbers(2, 3), []
    for function in [
        lambda z: z,
        lambda z: z[0],
        lambda z: z.imag,
        lambda z: z.conj(),
        lambda z: z.resolve_conj(),
        lambda z: z.reshape(-1),
        lambda z: weight.T,
        lambda z: z.mul_(1j) + 1,
        lambda z: weight.add_(z) + 1,
        lambda z: z.conj().add_(1j) + 1,
        lambda z: (z * 2, torch.view_as_real(z).zero_())[0],
    ]:
        result = compile(function)(z := numbers(2, 3))
        seen.append(result.clone())
        result.add_(1)
        seen += [z, weight.clone()]
    return seen


@like_eager
def test_a_write_to_a_real_view_is_seen_through_the_complex_tensor(compile):
    weight = numbers(3)
    fast = compile(lambda x, z: (x.add_(1), z * weight)[1])
    z, x = numbers(3), torch.zeros(3)
    return [fast(x, z), fast(z.real, z), fast(weight.imag, z), fast(x, z.conj())]


def test_results_have_eagers_strides():
    def function(z, r):
        return z.abs(), z * 2, r * z, z + r, r * 1j

    fast = anyshape.compile(function, strict=True)
    for z, r in itertools.product([numbers(3, 4), numbers(4, 3).T], [torch.ones(3, 4), torch.ones(4, 3).T]):
        assert_close(fast(z, r), function(z, r), check_stride=True)


@like_eager
def test_a_conjugate_follows_a_write_to_its_base(compile):
    def function(z):
        own = z * 2
        conjugate = own.conj()
        own += 1j
        return conjugate * 1, conjugate.is_conj(), z.is_conj()

    return compile(function)(numbers(3)), list(map(compile(lambda z: z.is_conj()), [numbers(2), numbers(2).conj()]))


def test_a_recurrence_keeps_complex_state():
    class Diagonal(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", numbers(4))
            self.state = numbers(4)

        def forward(self, x):
            self.state = self.state * (-self.rates.abs() + 1j * self.rates.imag).exp() + x
            return self.state.real * 2

    model = Diagonal()
    fast = anyshape.compile(copy.deepcopy(model), strict=True)
    for x in torch.randn(4, 4):
        assert_close(fast(x), model(x))
    assert_whole(fast)
