"""What the fuzzer has found, each as the small program that showed it."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_follows_eager, assert_matches_eager

import anyshape
from anyshape.backends.llvm.target import runnable_targets


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("divide", [torch.remainder, torch.fmod, torch.floor_divide])
def test_an_empty_tensor_can_be_divided_by_a_number_that_is_zero(divide):
    calls = [(whole(m, dtype=torch.int64), whole(n)) for m, n in [(3, 2), (0, 0), (3, 0), (0, 2)]]
    assert_follows_eager(lambda x, y: divide(x, len(y)), calls)
    assert_follows_eager(lambda x: divide(x, 0), [(whole(0, 2, dtype=torch.int64),), (whole(1, 2, dtype=torch.int64),)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lengths", [(0, 3), (3, 0)])
def test_a_fallback_takes_an_empty_complex_tensor(lengths):
    assert_matches_eager(lambda x: torch.complex(x, -x).exp().real, [(whole(n, 2) / 3,) for n in lengths])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_keeps_the_precision_of_float64(mode):
    calls = [(whole(1, 2, *size, dtype=torch.float64),) for size in [(7, 16), (3, 5)]]
    assert_matches_eager(lambda x: F.interpolate(x, size=(3, 7), mode=mode, antialias=True), calls)


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.smooth_l1_loss])
def test_a_loss_takes_a_target_of_bools(loss):
    assert_matches_eager(lambda x, target: loss(x, target), [(whole(n) / 3, whole(n) > 0) for n in (5, 19)])


def test_a_written_view_is_read_in_a_branch_and_after_it():
    def program(x, y):
        view = (y * 1)[1:]
        view.add_(1)
        return torch.cond(x.sum() > 0, lambda: view.relu(), lambda: view.cumsum(0)) + view

    fast, y = anyshape.compile(program), whole(5)
    for sign, branch in (1, (y[1:] + 1).relu()), (-1, (y[1:] + 1).cumsum(0)):
        assert torch.equal(fast(torch.full((2,), sign), y), branch + y[1:] + 1)


@pytest.mark.parametrize("divide", [torch.remainder, torch.fmod, torch.floor_divide])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_divisor_that_wraps_to_zero_is_refused(divide, dtype):
    x, fast = whole(5, dtype=dtype), anyshape.compile(lambda x, y: divide(x, len(y)))
    assert torch.equal(fast(x, whole(259)), divide(x, 259))
    for call in lambda: fast(x, whole(512)), lambda: anyshape.compile(lambda x: divide(x, 256))(x):
        with pytest.raises(ZeroDivisionError):
            call()


def test_the_magnitude_of_a_complex_zero_has_a_gradient_of_zero():
    def magnitude(x):
        return torch.view_as_complex(x).abs()

    x = torch.tensor([[0.0, 0], [3, 4], [0, -2]], requires_grad=True)
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (anyshape.compile(magnitude), magnitude)))


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("is_real", [False, True])
def test_padding_takes_a_lone_token_whose_sizes_are_constant(is_real):
    weight = whole(17, 17)

    def program(x, mask):
        heads, real = x[:, None], mask[:, None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, real & real.mT)[:, 0].sinc() @ weight + 1

    fast, x, mask = (
        anyshape.compile(program, shapes="static", padding="mask"),
        whole(1, 1, 17),
        torch.tensor([[is_real]]),
    )
    assert_close(fast(x, mask), program(x, mask) * is_real)
    assert not fast.programs[0].graph.inner_symbols


def test_attention_over_many_keys_does_not_pile_up_roundings():
    queries, keys, values = torch.zeros(1, 3, 4), torch.zeros(1, 20_000, 4), torch.full((1, 20_000, 4), 0.1)
    result = anyshape.compile(lambda *operands: F.scaled_dot_product_attention(*operands))(queries, keys, values)
    torch.testing.assert_close(result, values[:, :3], rtol=5e-6, atol=0)


def test_many_small_weights_beside_a_large_one_are_not_rounded_away():
    bias, values = torch.full((1, 4000), -17.0), torch.zeros(1, 4000, 1)
    bias[0, 0], values[0, 0] = 0, 1
    fast = anyshape.compile(lambda x, bias: F.scaled_dot_product_attention(x[:, :1] * 0, x, x, bias))
    torch.testing.assert_close(fast(values, bias).item(), bias.double().softmax(1)[0, 0].item(), rtol=4e-6, atol=0)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x, keys, values: (x @ keys.mT).softmax(-1) @ values,
        lambda x, keys, values: F.scaled_dot_product_attention(x, keys, values, scale=1),
        lambda x, keys, values: F.scaled_dot_product_attention(x * 0, keys, values, x @ keys.mT),
    ],
    ids=["softmax", "attention", "attention's bias"],
)
def test_a_weight_near_one_has_an_accurate_slope(attend):
    x, keys, values = torch.linspace(8, 14, 20).view(1, 20, 1), torch.tensor([[[1.0], [0], [0]]]), torch.eye(3)[None]

    def slopes(function, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(function(leaf, keys.to(dtype), values.to(dtype))[..., 0].sum(), leaf)[0].float()

    torch.testing.assert_close(
        slopes(anyshape.compile(attend), x.dtype), slopes(attend, torch.float64), rtol=5e-6, atol=0
    )


@pytest.mark.parametrize(
    "attend", [lambda x: x.softmax(-1), lambda x: F.scaled_dot_product_attention(x, x, x.detach())]
)
def test_an_infinite_gradient_passes_through_softmax_as_in_eager(attend):
    x, given = (torch.rand(1, 3, 3) + 1).requires_grad_(), torch.ones(1, 3, 3)
    given[0, 0, 0] = torch.inf
    ours, eagers = (torch.autograd.grad(f(x), x, given)[0] for f in (anyshape.compile(attend), attend))
    assert_close(ours, eagers)


def test_pixels_are_unshuffled_in_an_empty_batch_too():
    x = whole(0, 2, 4, 6)
    assert anyshape.compile(lambda x: F.pixel_unshuffle(x, 2))(x).shape == F.pixel_unshuffle(x.to("meta"), 2).shape


def test_a_row_that_a_huge_bias_hides_whole_has_the_gradient_of_a_mean():
    def program(x):
        return F.scaled_dot_product_attention(x.detach(), x.detach(), x, torch.full((3, 3), torch.finfo(x.dtype).min))

    x = whole(1, 1, 3, 4).requires_grad_()
    assert_close(torch.autograd.grad(anyshape.compile(program)(x).sum(), x)[0], torch.ones_like(x))


def test_the_mean_cross_entropy_of_no_classes_is_nan():
    calls = [(whole(2, classes), whole(2, classes).softmax(1)) for classes in (3, 0)]
    assert_matches_eager(lambda x, target: F.cross_entropy(x, target), calls)


def test_the_median_along_an_expanded_axis_is_the_repeated_element():
    x = torch.tensor([[1], [0], [7]])
    assert torch.equal(anyshape.compile(lambda x: x.expand(-1, 2).median(1)[0])(x), x[:, 0])


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize(("shape", "axes"), [((300, 48), 0), ((2000, 16, 2), (0, 2)), ((3, 4000), 1)])
def test_a_sum_is_as_accurate_in_every_layout_and_with_constant_sizes(shape, axes, shapes):
    x = torch.full(shape, 0.1)
    result = anyshape.compile(lambda x: x.sum(axes), shapes=shapes)(x)
    torch.testing.assert_close(result, x.double().sum(axes).float(), rtol=3e-7, atol=0)


def test_an_empty_vector_by_matrices_gives_zeros():
    calls = [(whole(0), whole(batch, columns, 0)) for batch, columns in ((1, 2), (3, 40))]
    assert_matches_eager(lambda x, y: (y.chunk(2, 2)[-1], x @ y.mT), calls)


def test_a_float64_total_is_narrowed_to_float16_without_a_library(monkeypatch):
    for target in runnable_targets():
        monkeypatch.setenv("ANYSHAPE_CPU_TARGET", target)
        assert_matches_eager(lambda x: F.tanhshrink(x.norm(1, 0)), [(whole(2, dtype=torch.float16),)])
