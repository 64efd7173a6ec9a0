"""A sample of conformance/architectures.py, and real vision models and a cross-encoder."""

import pytest
import torch
import transformers
from architectures import NATIVE, aten_arithmetic, difference, judge

import anyshape

QUICK = ["mixtral", "convnext", "wav2vec2"]
SLOW = ["deberta-v2", "gemma2", "gpt_oss", "qwen3_next", "swin", "clip", "encodec", "xlm", "rt_detr"]


@pytest.mark.parametrize("model_type", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_an_architecture_is_right_and_native(model_type):
    outcome = judge(model_type, shows_tracebacks=True)
    assert outcome.verdict == NATIVE, outcome


def test_the_script_notices_a_wrong_result_and_arithmetic_by_pytorch():
    x = torch.tensor([1.0, 2.0, torch.finfo().min])
    assert difference((x,), (x.clone(),)) is None
    assert all(difference((wrong,), (x,)) for wrong in (x + 0.01, x.clamp(0), x * torch.nan, x[:2], x.double()))
    assert aten_arithmetic(lambda x: x.clone().exp(), {"x": x}) == ["aten::exp"]


def images(*shapes):
    return [{"pixel_values": torch.randn(batch, 3, height, width)} for batch, height, width in shapes]


def pairs(name):
    tokenizer, passages = transformers.AutoTokenizer.from_pretrained(name), ["Yes.", "The train leaves at nine.", "No"]
    return [tokenizer(["When does it leave?"] * n, passages[:n], padding=True, return_tensors="pt") for n in (2, 1, 3)]


PRETRAINED = {
    "microsoft/resnet-50": (
        "ImageClassification",
        lambda _: images((2, 224, 224), (1, 97, 160), (3, 33, 32), (1, 1, 1)),
        1,
    ),
    # At its own size, it does not resize its positions.
    "facebook/dinov2-small": ("", lambda _: images((2, 224, 224), (1, 98, 154), (3, 45, 14), (1, 518, 518)), 2),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("SequenceClassification", pairs, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
@torch.no_grad()
def test_a_pretrained_model_is_right_and_native(name):
    head, calls, programs = PRETRAINED[name]
    model = getattr(transformers, f"AutoModel{head and 'For'}{head}").from_pretrained(name)
    fast = anyshape.compile(model)
    for inputs in calls(name):
        assert difference(fast(**inputs), model(**inputs)) is None
    assert (len(fast.programs), fast.fallbacks, fast.eager_calls) == (programs, [], 0), str(fast.explain())
    assert aten_arithmetic(fast, inputs) == []
