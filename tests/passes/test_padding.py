import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import anyshape
from anyshape.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("no_grad")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48, "vocab_size": 50}


def masks():
    """Right and left padding, holes, an empty row, no padding, nothing but padding, and one token."""
    right = (torch.arange(19) < torch.tensor([[19], [4], [11]])).long()
    holed = torch.randint(0, 2, (4, 37))
    holed[2] = 0
    return [right, right.flip(1), holed, torch.ones(2, 5).long(), torch.zeros(2, 3).long(), torch.ones(1, 1).long()]


def assert_same_at_real_positions(result, expected, mask):
    is_real = mask != 0
    torch.testing.assert_close(result[is_real], expected[is_real], rtol=1e-4, atol=1e-5)
    assert not result[~is_real].any()


def skipped_share(fast):
    words = fast.programs[0].graph.remarks[0].split()
    return int(words[4]) / int(words[7])


def tokens_computed(fast, *arguments):
    """By the program itself, with a late size, as its graph says."""
    (count,) = fast.programs[0].graph.inner_symbols
    entry = anyshape.runtime.program.Entry
    frames, call = [], entry.call
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entry, "call", lambda self, *args: frames.append((self, call(self, *args))) or frames[-1][1])
        with fast.profiling():
            fast(*arguments)
    return frames[-1][0].sizes(frames[-1][1])[count]


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.slow)])
def test_an_encoder_skips_its_padding_and_its_pooler_is_exact(attention):
    model = transformers.BertModel(transformers.BertConfig(**SMALL, attn_implementation=attention)).eval()
    fast = anyshape.compile(model, padding="attention_mask")
    for mask in masks():
        ids = torch.randint(0, 50, mask.shape)
        result, expected = fast(ids, mask), model(ids, mask)
        assert_same_at_real_positions(result.last_hidden_state, expected.last_hidden_state, mask)
        torch.testing.assert_close(result.pooler_output, expected.pooler_output, rtol=1e-4, atol=1e-5)
    assert len(fast.programs) == 1 and "padding is skipped in 12 of the 12 matmuls" in str(fast.explain())
    right = masks()[0]
    assert tokens_computed(fast, right + 1, right) == right.sum()
    assert tokens_computed(fast, right + 1, right.flip(1)) == right.sum() + 2  # The pooler reads each first position.


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_decoder_skips_its_padding(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, num_key_value_heads=1, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    fast = anyshape.compile(model, padding="attention_mask")
    for mask in masks():
        call = {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask, "use_cache": False}
        assert_same_at_real_positions(fast(**call).logits, model(**call).logits, mask)
    assert skipped_share(fast) == 1


@pytest.mark.slow
def test_a_decoder_generates_the_same_tokens_from_left_padding():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    fast, left = anyshape.compile(model, padding="attention_mask"), masks()[1]
    call = {"input_ids": torch.randint(3, 50, left.shape), "attention_mask": left, "max_new_tokens": 3}
    assert torch.equal(fast.generate(**call, pad_token_id=0), model.generate(**call, pad_token_id=0))


@pytest.mark.slow
def test_a_decoder_as_long_as_its_encoder_keeps_all_of_its_results():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    model = transformers.T5Model(config).eval()
    fast = anyshape.compile(model, padding="attention_mask")
    for mask in masks()[:3]:
        ids, targets = torch.randint(0, 50, (2, *mask.shape))
        call = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": targets, "use_cache": False}
        result, expected = fast(**call), model(**call)
        torch.testing.assert_close(result.last_hidden_state, expected.last_hidden_state, rtol=1e-4, atol=1e-5)
        assert_same_at_real_positions(result.encoder_last_hidden_state, expected.encoder_last_hidden_state, mask)
    assert skipped_share(fast) == 1


class Handwritten(nn.Module):
    def __init__(self, fill=-math.inf):
        super().__init__()
        self.inner, self.outer, self.fill = nn.Linear(8, 24), nn.Linear(8, 8), fill

    def forward(self, x, mask):
        query, key, value = (
            self.inner(x.transpose(0, 1).flatten(0, 1)).view(x.shape[1], x.shape[0], 24).transpose(0, 1).chunk(3, -1)
        )
        scores = (query @ key.mT / 3).masked_fill(mask[:, None] == 0, self.fill)
        return self.outer(scores.softmax(-1) @ value)


@pytest.mark.parametrize("fill", [-1e9, -5.0, pytest.param(-math.inf, marks=pytest.mark.slow)])
def test_attention_that_is_spelled_out_is_right_however_weak_its_mask(fill):
    model = Handwritten(fill)
    fast = anyshape.compile(model, padding=1)
    for mask in masks():
        x = torch.randn(*mask.shape, 8)
        assert_same_at_real_positions(fast(x, mask), model(x, mask), mask)
    assert "ragged_written_out_attention" in str(fast.programs[0].graph)
    right = masks()[0]
    assert tokens_computed(fast, torch.randn(3, 19, 8), right) == (right.numel() if fill == -5 else right.sum())


@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_pooling_reads_what_it_would_in_eager(shapes):
    layer = nn.Linear(8, 19)

    def pooled(x, mask, picks):
        hidden, weights = layer(x).tanh(), mask[..., None].float()
        last = hidden[torch.arange(x.shape[0]), picks]
        return (hidden * weights).sum(1), hidden.masked_fill(weights == 0, -9).amax(1), hidden[:, -1], last

    fast = anyshape.compile(pooled, padding="mask", shapes=shapes)
    for mask in masks()[:3]:
        call = torch.randn(*mask.shape, 8), mask.bool(), torch.randint(0, mask.shape[1], mask.shape[:1])
        torch.testing.assert_close(fast(*call), pooled(*call))
    assert skipped_share(fast) == 1


def test_what_mixes_in_masked_positions_is_left_padded_and_reported():
    first, second, filters = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(8, 8, 3)

    def model(x, mask):
        mixed = F.conv1d(first(x).mT, filters, padding=1).mT
        return second(mixed + mixed.mean(1, keepdim=True))

    fast = anyshape.compile(model, padding="mask")
    for mask in masks():
        x = torch.randn(*mask.shape, 8)
        assert_same_at_real_positions(fast(x, mask), model(x, mask), mask)
    assert skipped_share(fast) == 0.5
    assert "`convolution` at test_padding.py" in str(fast.explain())


def test_a_saved_program_skips_padding_too(tmp_path):
    model, mask = Handwritten(), masks()[0]
    fast, x = anyshape.compile(model, padding="mask"), torch.randn(*mask.shape, 8)
    fast(x, mask)
    anyshape.save(fast, tmp_path / "model.anyshape")
    loaded = anyshape.load(tmp_path / "model.anyshape")
    assert_same_at_real_positions(torch.as_tensor(loaded(x.numpy(), mask.numpy())), model(x, mask), mask)
    assert skipped_share(loaded) == 1
    assert loaded(x.numpy()[:0], mask.numpy()[:0]).shape == (0, 19, 8)


def test_gradients_flow_from_the_real_positions():
    model, mask = Handwritten(), masks()[0]
    x = torch.randn(*mask.shape, 8)
    with torch.enable_grad():
        (ours,) = torch.autograd.grad(anyshape.compile(model, padding=1)(x, mask).sum(), model.inner.weight)
        (theirs,) = torch.autograd.grad(model(x, mask)[mask != 0].sum(), model.inner.weight)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_batch_of_nothing_but_padding_may_attend_to_itself():
    layer = nn.Linear(8, 8)

    def model(x, mask):
        hidden, sees = layer(x), mask.bool()[:, None] | torch.eye(x.shape[1], dtype=torch.bool)
        return F.scaled_dot_product_attention(hidden, hidden, hidden, sees)

    fast = anyshape.compile(model, padding="mask")
    for mask in masks()[0], torch.zeros(2, 3).long(), torch.zeros(2, 1).long():
        x = torch.randn(*mask.shape, 8)
        assert_same_at_real_positions(fast(x, mask), model(x, mask), mask)


def test_a_mistaken_declaration_names_its_cause():
    model, mask = Handwritten(), masks()[0]
    x = torch.randn(*mask.shape, 8)
    with pytest.raises(ArgumentError, match="none of the parameters, which are x, mask"):
        anyshape.compile(model, padding="attention_mask")
    with pytest.raises(ArgumentError, match="name or the position"):
        anyshape.compile(model, padding=True)
    with pytest.raises(ArgumentError, match=r"\[batch, length\], but is of shape \[3, 19, 8\]"):
        anyshape.compile(model, padding="x")(x, mask)
    with pytest.raises(anyshape.ShapeError, match="must be zero at the padding"):
        anyshape.compile(lambda x, is_padding: model(x, ~is_padding), padding=1, strict=True)(x, mask == 0)
    with pytest.raises(anyshape.ShapeError, match="must be zero at the padding"):
        anyshape.compile(lambda x, is_padding: model(x, ~is_padding), padding=1, strict=True)(x, mask < 0)


def _reversed_by_matrix(h):
    return torch.eye(h.shape[1]).flip(0) @ h


def _shifted_by_a_write(h):
    shifted = h.clone()
    shifted[:, 1:] = h[:, :-1]
    return shifted


def _backwards(h):
    return (h.shape[1] - 1 - torch.arange(h.shape[1]))[None, :, None].expand_as(h)


REARRANGED = [
    lambda h: h.flip(1),
    lambda h: h.flip(0),
    lambda h: h.roll(1, 1),
    lambda h: h.roll(4),
    lambda h: h.gather(1, _backwards(h)),
    lambda h: h.scatter(1, _backwards(h), h),
    lambda h: h[:, _backwards(h)[0, :, 0]],
    lambda h: h[torch.arange(h.shape[0])[:, None], h[..., 0].argsort(1)],
    lambda h: h.sort(1).values,
    lambda h: h.argsort(1),
    lambda h: F.pad(h, (0, 0, 1, -1)),
    lambda h: F.pad(h, (0, 0, 1, 0))[:, :-1],
    lambda h: h.reshape(-1, 2, 4).transpose(0, 1).reshape(h.shape),
    lambda h: h.flatten(0, 1).flip(0).view(h.shape),
    lambda h: h.flip(1) * h.sigmoid(),
    lambda h: F.pad(h, (0, 0, 1, -1)) * h,
    lambda h: torch.cat([h, h.flip(1)], -1),
    lambda h: torch.where(h > 0, _reversed_by_matrix(h), h),
    lambda h: anyshape.scan(lambda c, row: (c, row.flip(0)), h[:, 0], h.transpose(0, 1))[1].transpose(0, 1),
    _reversed_by_matrix,
    _shifted_by_a_write,
]
IN_PLACE = [
    lambda h: h.flip(2).roll(1, 2),
    lambda h: h.sort(2).values,
    lambda h: h.log_softmax(2).gather(2, h.argmax(2, keepdim=True)),
    lambda h: h.scatter(2, h.argmax(2, keepdim=True), 1.0),
    lambda h: h[..., [2, 0]],
    lambda h: F.pad(h, (1, 2)).cumsum(1),
    lambda h: h + h[:, :1],
    lambda h: (torch.ones(3, 4) @ h.mT).mT,
    lambda h: F.conv1d(F.pad(h.mT, (2, 0)), torch.ones(4, 4, 3)).mT,
]
SQUARE = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]])


@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_only_results_whose_tokens_are_in_place_are_zeroed(shapes):
    recurrent = nn.GRU(4, 2, batch_first=True, bidirectional=True)

    def model(x, mask):
        h = x.tanh() + mask[..., None]
        in_place = [recurrent(h)[0], *(step(h) for step in IN_PLACE)]
        return [mask.flip(1), *(step(h) for step in REARRANGED)], in_place, h.transpose(0, 1)

    x, fast = torch.randn(4, 4, 4), anyshape.compile(model, padding="mask", shapes=shapes, strict=True)
    (rearranged, in_place, transposed), expected = fast(x, SQUARE), model(x, SQUARE)
    torch.testing.assert_close(rearranged, expected[0])
    torch.testing.assert_close(in_place, [h * SQUARE[..., None] for h in expected[1]])
    assert_same_at_real_positions(transposed, expected[2], SQUARE.T)


@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_tokens_with_the_length_first_are_not_zeroed_where_it_equals_the_batch(shapes):
    def model(x, mask):
        return x + mask.T[..., None]

    x = torch.randn(4, 4, 2)
    torch.testing.assert_close(anyshape.compile(model, padding="mask", shapes=shapes)(x, SQUARE), model(x, SQUARE))
