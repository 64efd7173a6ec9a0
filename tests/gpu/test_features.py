"""Training, RNG, branches, padding and generating, with PyTorch's tensors on a GPU. Eager runs on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from gpu.placing import CUDA, HAS_GPU, SLOW_TO_SIMULATE, placed
from support import assert_close, relative_error
from torch import nn

import anyshape

pytestmark = [pytest.mark.usefixtures("gpu"), *SLOW_TO_SIMULATE]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(20, 16), nn.Conv1d(16, 16, 3, padding=1), nn.LayerNorm(16)
        self.head = nn.Linear(16, 20)

    def forward(self, ids):
        x = self.norm(self.mix(self.table(ids).mT).mT)
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.cross_entropy(self.head(F.gelu(x)).flatten(0, 1), ids.flatten())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)], ids=str)
def test_gradients_are_eagers(dtype, tolerance, on_gpu):
    put = placed if HAS_GPU else copy.deepcopy  # PyTorch's backward refuses tensors on a simulated device.
    exact = Classifier().to(dtype)
    fast = anyshape.compile(model := put(exact))
    exact.double()
    for shape in (2, 5), (3, 41):
        ids = torch.randint(20, shape)
        actual = torch.autograd.grad(fast(put(ids)), list(model.parameters()))
        for ours, theirs in zip(actual, torch.autograd.grad(exact(ids), list(exact.parameters())), strict=True):
            assert ours.is_cuda == HAS_GPU and relative_error(ours, theirs) < tolerance
    assert (fast.fallbacks, fast.eager_calls) == ([], 0)


def test_a_draw_is_the_cpus_for_the_same_seed():
    fast, x, results = anyshape.compile(lambda x: F.dropout(x, 0.3) + torch.rand_like(x)), torch.randn(9, 70), []
    for given in x, placed(x):
        torch.manual_seed(1)
        results.append(fast(given))
    assert results[1].is_cuda and not fast.fallbacks
    assert_close(*results)


def test_the_data_chooses_a_branch():
    fast = anyshape.compile(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.exp(), (x,)))
    x = torch.rand(3, 4)
    assert_close([fast(placed(x)), fast(placed(-x))], [x.sin(), (-x).exp()])


def test_declared_padding_comes_back_as_zeros():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "vocab_size": 50}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    ids, mask = torch.randint(50, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    with torch.no_grad():
        result = anyshape.compile(placed(model), padding="attention_mask")(*placed((ids, mask)))
        assert_close(result.last_hidden_state, model(ids, mask).last_hidden_state * mask[..., None])


def test_generate_gives_eagers_tokens():
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.3, eos_token_id=None,
    )  # fmt: skip
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 50, (2, 4))
    fast = anyshape.compile(placed(model))
    actual = fast.generate(ids.to(CUDA), max_new_tokens=4, do_sample=False)
    assert_close(actual, model.generate(ids, max_new_tokens=4, do_sample=False))
    assert fast.programs and (fast.fallbacks, fast.eager_calls) == ([], 0)
