"""Real, unmodified text encoders against eager PyTorch."""

import copy
import functools
import traceback

import pytest
import torch
import transformers
from support import relative_error

import anyshape

pytestmark = pytest.mark.usefixtures("no_grad")

MINILM, DISTILBERT = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
TEXTS = ["Good morning.", "The train to the coast leaves at a quarter past nine.", "Rain?"]
both_models = pytest.mark.parametrize("name", [MINILM, DISTILBERT], ids=["minilm", "distilbert"])


@functools.cache
def load(name):
    return transformers.AutoModel.from_pretrained(name)


@functools.cache
def shared(name):
    return anyshape.compile(load(name))


@pytest.fixture(scope="module", autouse=True)
def _free_models():
    yield
    load.cache_clear()
    shared.cache_clear()


def padded(batch, length):
    lengths = torch.randint(1, length + 1, (batch, 1))
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1000, 30000, (batch, length)) * mask, "attention_mask": mask}


def assert_agrees(fast, model, inputs):
    """Returns the compiled model's result."""
    result, expected = fast(**inputs), model(**inputs)
    assert type(result) is type(expected)
    if isinstance(expected, dict):
        assert list(result) == list(expected)
    for got, wanted in zip(tensors_of(result), tensors_of(expected), strict=True):
        assert got.dtype == wanted.dtype
        assert relative_error(got, wanted) < 1e-4
    assert fast.eager_calls == 0
    return result


def tensors_of(output):
    if isinstance(output, torch.Tensor):
        return [output]
    return [tensor for part in (output.values() if isinstance(output, dict) else output) for tensor in tensors_of(part)]


SMALL_FIRST = [(1, 1), (1, 2), (2, 1), (3, 3), (5, 17), (16, 512), (1, 1)]
LARGE_FIRST = [(2, 512), (1, 1), (16, 7), (12, 32), (1, 384)]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        pytest.param(MINILM, SMALL_FIRST, id="minilm, small first"),
        pytest.param(MINILM, LARGE_FIRST, id="minilm, large first", marks=pytest.mark.slow),
        pytest.param(DISTILBERT, SMALL_FIRST, id="distilbert, small first", marks=pytest.mark.slow),
        pytest.param(DISTILBERT, LARGE_FIRST, id="distilbert, large first", marks=pytest.mark.slow),
    ],
)
def test_one_program_serves_every_shape_whichever_comes_first(name, shapes):
    fast = anyshape.compile(load(name))
    for shape in shapes:
        assert_agrees(fast, load(name), padded(*shape))
    assert (len(fast.programs), fast.fallbacks) == (1, [])


@both_models
def test_a_tokenizers_output_goes_straight_in(name):
    tokenizer, fast = transformers.AutoTokenizer.from_pretrained(name), anyshape.compile(load(name))
    for texts in [(TEXTS,), (TEXTS, TEXTS[::-1]), (TEXTS[:1],)]:
        inputs = tokenizer(*texts, padding=True, return_tensors="pt", return_token_type_ids=name == MINILM)
        assert_agrees(fast, load(name), inputs)
    assert len(fast.programs) == 1


def with_token(token):
    inputs = padded(2, 5)
    inputs["input_ids"][1, 0] = token
    return inputs


def changed(key, change):
    inputs = padded(2, 5)
    return {**inputs, key: change(inputs[key])}


BAD_INPUTS = {
    "token too large": (lambda: with_token(30522), "index 30522 "),
    "token far too large": (lambda: with_token(2**40), f"index {2**40} "),
    "negative token": (lambda: with_token(-1), "index -1 "),
    "513 tokens": (lambda: padded(1, 513), ".shape[1] is 513"),
    "float ids": (lambda: changed("input_ids", torch.Tensor.float), "float32"),
    "ids of rank 1": (lambda: changed("input_ids", lambda ids: ids[0]), "[5]"),
    "ids of rank 3": (lambda: changed("input_ids", lambda ids: ids[None]), "[1, 2, 5]"),
    "mask of another batch": (
        lambda: changed("attention_mask", lambda mask: mask.repeat(2, 1)[:3]),
        "attention_mask.shape[0] is 3",
    ),
    "types of another length": (lambda: {**padded(2, 5), "token_type_ids": torch.zeros(2, 7).long()}, ".shape[1] is 7"),
    "type out of range": (lambda: {**padded(2, 5), "token_type_ids": torch.full((2, 5), 2)}, "index 2 "),
}


def assert_refused_like_eager(fast, model, case):
    make, mention = BAD_INPUTS[case]
    inputs = make()
    try:
        model(**inputs)
    except Exception as error:
        eager_error = type(error)
    else:  # The model itself ignores or repairs this input.
        assert_agrees(fast, model, inputs)
        return
    with pytest.raises(eager_error) as caught:
        fast(**inputs)
    assert mention in "".join(traceback.format_exception_only(caught.value))
    if "rank" not in case:  # There the model's own code may be the first to fail.
        assert isinstance(caught.value, anyshape.Error) and caught.value.at is not None


@both_models
@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_raises_on_a_warm_call_and_the_next_call_works(name, case):
    fast = shared(name)
    fast(**padded(2, 5), **({"token_type_ids": torch.zeros(2, 5).long()} if "type" in case else {}))
    assert_refused_like_eager(fast, load(name), case)
    assert_agrees(fast, load(name), padded(2, 6))


@both_models
def test_bad_input_raises_on_a_first_call_and_the_next_call_works(name):
    small = copy.deepcopy(load(name))
    layers = small.encoder.layer if name == MINILM else small.transformer.layer
    del layers[1:]
    for case in BAD_INPUTS:
        fast = anyshape.compile(small)
        assert_refused_like_eager(fast, small, case)
        if case in ("token too large", "513 tokens", "float ids"):
            assert_agrees(fast, small, padded(2, 6))
            assert len(fast.programs) == 1


@both_models
def test_results_are_never_overwritten(name):
    results = [shared(name)(**padded(2, 9)).last_hidden_state for _ in range(3)]
    copies = [result.clone() for result in results]
    for shape in (2, 9), (4, 40), (1, 1):
        shared(name)(**padded(*shape))
    assert all(map(torch.equal, results, copies))


@both_models
def test_changed_weights_show_in_the_next_call_with_no_new_program(name):
    model = copy.deepcopy(load(name))
    fast, inputs = anyshape.compile(model), padded(2, 9)
    matrix = next(weight for key, weight in model.named_parameters() if "layer.3" in key and weight.ndim == 2)
    for change in [
        lambda: model.load_state_dict({key: weight * 1.05 for key, weight in model.state_dict().items()}),
        lambda: matrix[5:40].mul_(-3),
        lambda: fast.load_state_dict({key: weight * 0.9 for key, weight in model.state_dict().items()}, assign=True),
    ]:
        before = fast(**inputs).last_hidden_state
        change()
        assert relative_error(assert_agrees(fast, model, inputs).last_hidden_state, before) > 1e-3
    assert len(fast.programs) == 1


def test_changed_attributes_show_in_the_next_call():
    model = copy.deepcopy(load(MINILM))
    fast, inputs = anyshape.compile(model), padded(2, 9)
    before = fast(**inputs).last_hidden_state
    model.embeddings.LayerNorm.eps = 0.5
    assert relative_error(assert_agrees(fast, model, inputs).last_hidden_state, before) > 1e-3
    model.config.output_hidden_states = True
    assert len(assert_agrees(fast, model, inputs).hidden_states) == 7


@both_models
@pytest.mark.parametrize("option", [{"output_hidden_states": True}, {"return_dict": False}], ids=str)
def test_output_options_are_honoured(name, option):
    model = copy.deepcopy(load(name))
    fast = anyshape.compile(model)
    for shape in (2, 9), (1, 4), (3, 5):
        assert_agrees(fast, model, {**padded(*shape), **option})
    assert len(fast.programs) == 1


@both_models
def test_eager_attention_gives_its_weights(name):
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    fast = anyshape.compile(model)
    for shape in (2, 9), (1, 1), (3, 20):
        inputs = {**padded(*shape), "output_attentions": True}
        inputs["attention_mask"][1:2] = 0
        assert len(assert_agrees(fast, model, inputs).attentions) == 6
    assert len(fast.programs) == 1


@both_models
def test_a_mask_may_have_any_pattern(name):
    ids = padded(3, 9)["input_ids"]
    left_padded = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long()
    zero_row = torch.tensor([[1], [0], [1]]).expand(3, 9)
    for mask in left_padded, zero_row, torch.zeros_like(ids), torch.ones_like(ids), torch.randint(2, (3, 9)):
        assert_agrees(shared(name), load(name), {"input_ids": ids, "attention_mask": mask})


@pytest.mark.parametrize("dtype", [None, torch.int32, torch.bool, torch.float32], ids=str)
def test_a_mask_may_have_any_dtype_or_be_left_out(dtype):
    fast = anyshape.compile(load(MINILM))
    for shape in (3, 9), (1, 1):
        ids, mask = padded(*shape).values()
        assert_agrees(fast, load(MINILM), {"input_ids": ids.int(), "attention_mask": dtype and mask.to(dtype)})
    assert len(fast.programs) == 1


def test_a_call_with_gradients_on_works():
    with torch.enable_grad():
        assert assert_agrees(shared(MINILM), load(MINILM), padded(2, 5)).pooler_output.requires_grad


def test_the_stand_in_saves_as_the_original(tmp_path):
    shared(MINILM).save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["BertModel"]
    assert_agrees(shared(MINILM), loaded, padded(2, 5))


def test_a_pipeline_runs_the_compiled_model():
    fast, tokenizer = anyshape.compile(load(MINILM)), transformers.AutoTokenizer.from_pretrained(MINILM)
    ours, eager = (
        transformers.pipeline("feature-extraction", model=model, tokenizer=tokenizer, device="cpu")(TEXTS)
        for model in (fast, load(MINILM))
    )
    assert all(relative_error(got, wanted) < 1e-4 for got, wanted in zip(ours, eager, strict=True))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)
