"""Operators with unusual dtypes, masks and options."""

import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager
from behaviour.models import fixed
from torch import nn


@like_eager
def test_half_overflow_is_noticed(compile):
    """A loss scaler looks for infinities that only float16 arithmetic makes."""

    def scaled(g):
        big = g.half() * 1024
        return torch.isinf(big).sum(), (big / 1024).float(), (g.half() * g.half()).float()

    fast = compile(scaled)
    return [fast(fixed(n) * 200) for n in (4, 33, 100)]


@like_eager
def test_query_with_every_key_hidden(compile):
    """Left padding under a causal mask leaves rows with no key: zeros from SDPA, and finite gradients."""

    def attend(x, real):
        mask = real[:, None, None] & torch.ones(x.shape[2], x.shape[2], dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(x, x * 0.5, x + 1, mask)

    fast, seen = compile(attend), []
    for n in 5, 1, 70:
        x = fixed(2, 2, n, 8, grad=True)
        out = fast(x, torch.arange(n) >= torch.tensor([[0], [n // 2 + 1]]))
        seen.append((out.detach(), torch.autograd.grad(out.square().sum(), x)))
    return seen


@like_eager
def test_stock_encoder_with_padding(compile):
    """In inference, eager's TransformerEncoder gives zeros at padded places, which a plain mean then counts."""
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    fast = compile(encoder)
    with torch.no_grad():
        return [
            fast(fixed(2, n, 16), src_key_padding_mask=torch.arange(n) >= torch.tensor([[n], [2]])).mean(1)
            for n in (5, 11)
        ]


@like_eager
def test_padded_average_pool_rounds_up(compile):
    """The last window hangs over the padding, with each way of counting it."""

    def pool(x):
        return [
            F.avg_pool2d(x, (3, 4), (2, 3), (1, 2), True, count, divisor)
            for count in (True, False)
            for divisor in (None, 5)
        ]

    fast = compile(pool)
    return [fast(fixed(1, 2, h, w)) for h, w in ((4, 4), (5, 9), (1, 1), (10, 7))]


@like_eager
def test_transposed_convolution_crops(compile):
    """A grouped, dilated transposed convolution is told the size that it must give."""
    torch.manual_seed(0)
    up = nn.ConvTranspose2d(4, 6, (4, 3), (3, 2), (2, 1), groups=2, dilation=(1, 2))
    fast = compile(lambda x, like: up(x, output_size=like.shape[-2:]))
    with torch.no_grad():
        return [
            fast(fixed(2, 4, h, w), torch.zeros(3 * h - 3 + a, 2 * w + 1 + b))
            for h, w, a, b in ((3, 4, 0, 0), (5, 2, 2, 1), (2, 1, 1, 0))
        ]


@like_eager
def test_map_over_rows(compile):
    """PyTorch's map operator applies a function to each row."""
    from torch._higher_order_ops.map import map as map_rows

    fast = compile(lambda x: map_rows(lambda row: row.cumsum(0), x))
    return [fast(fixed(n, 3)) for n in (2, 4)]


@like_eager
def test_window_far_larger_than_the_image(compile):
    fast = compile(lambda x: torch.nn.functional.avg_pool2d(x, (4000, 40), (4000, 30), (0, 5), ceil_mode=True))
    return [fast(torch.randn(shape)) for shape in ((2, 500, 2, 4), (1, 3, 7, 90))]
