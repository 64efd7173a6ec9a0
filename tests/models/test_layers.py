"""`torch.nn`'s transformer against eager, whose fast path it must match, and models in half precision."""

import pytest
import torch
from support import assert_follows_eager, relative_error
from torch import nn

import anyshape

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")
SHAPES = [(2, 5), (1, 1), (3, 17)]


def on_the_right(batch, length):
    return torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))


def anywhere(batch, length):
    return (torch.rand(batch, length) < 0.4) & (torch.arange(length) != length - 1)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), **options).eval()


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({x: False}, marks=pytest.mark.slow) for x in ("enable_nested_tensor", "mask_check"))],
    ids=str,
)
def test_an_encoder_treats_padding_as_eager_does(options):
    model = encoder(**options)
    nn.init.normal_(model.norm.bias)
    calls = [(torch.randn(*shape, 8), None, pad(*shape)) for shape in SHAPES for pad in (on_the_right, anywhere)]
    assert_follows_eager(model, calls[:: 2 if "mask_check" in options else 1])


@pytest.mark.slow
def test_an_encoder_that_could_be_trained_keeps_its_padded_positions():
    model, x, padding = encoder(), torch.randn(3, 9, 8), on_the_right(3, 9)
    assert relative_error(anyshape.compile(model)(x, None, padding), model(x, None, padding)) < 1e-5


@pytest.mark.parametrize("batch_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_transformer_takes_any_lengths_and_masks(batch_first):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=batch_first).eval()

    def translate(source, target, mask, padding):
        source, target = (x if batch_first else x.transpose(0, 1) for x in (source, target))
        return model(source, target, tgt_mask=mask, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    def masks(n):
        return nn.Transformer.generate_square_subsequent_mask(n), torch.randn(n, n)

    assert_follows_eager(translate, [
        (torch.randn(b, n, 8), torch.randn(b, m, 8), mask, on_the_right(b, n))
        for (b, n), m in zip(SHAPES, (3, 4, 1), strict=True) for mask in masks(m)
    ])  # fmt: skip


@pytest.mark.parametrize("weights", [True, False])
def test_attention_takes_both_masks(weights):
    model = nn.MultiheadAttention(8, 2, batch_first=True, kdim=4, vdim=4, add_bias_kv=weights).eval()
    calls = [
        (torch.randn(b, n + 2, 8), torch.randn(b, n, 4), on_the_right(b, n), torch.ones(n + 2, n).triu(1) > 0)
        for b, n in SHAPES
    ]
    assert_follows_eager(lambda x, y, padding, mask: model(x, y, y, padding, weights, mask), calls)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2))
        self.layer, self.recurrent = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRU(8, 8)

    def forward(self, images):
        return self.recurrent(self.layer(self.stem(images).flatten(2).mT))[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@torch.no_grad()
def test_a_half_model_is_as_near_to_the_truth_as_eager(dtype):
    model, exact = Mixed().eval().to(dtype), Mixed().eval().double()
    exact.load_state_dict(model.state_dict())
    fast = anyshape.compile(model)
    for shape in (2, 3, 20, 24), (1, 3, 9, 31), (3, 3, 16, 16):
        result, truth = fast(x := torch.randn(shape, dtype=dtype)), exact(x.double())
        assert result.dtype is dtype and relative_error(result, truth) < 1.5 * relative_error(model(x), truth)
    assert (len(fast.programs), fast.fallbacks, fast.eager_calls) == (1, [], 0)
