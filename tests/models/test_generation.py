"""`generate` through a compiled model, against eager PyTorch's tokens."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers
from support import relative_error

import anyshape
from anyshape.jit.function import CompiledFunction

slow = pytest.mark.slow
SMOLLM, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"
PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived", "One, two,"]
VIEWS = {f"aten::{name}" for name in ["lift_fresh", "view", "unbind", "detach", "resolve_neg"]}

SMALL = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LLAMA = SMALL | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TINY = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 8}),
    "gemma2": ("Gemma2ForCausalLM", LLAMA | {"sliding_window": 8, "head_dim": 8}),
    "gpt2": ("GPT2LMHeadModel", SMALL | {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3}),
    "t5": (
        "T5ForConditionalGeneration",
        SMALL | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    ),
}


@functools.cache
def tiny(name):
    kind, options = getattr(transformers, TINY[name][0]), TINY[name][1]
    torch.manual_seed(0)
    model = kind(kind.config_class(**options)).eval()
    return anyshape.compile(model), model


def prompt(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(2, 64, (batch, length)) * mask, "attention_mask": mask}


def assert_generates_alike(fast, model, inputs, **options):
    results = []
    for each in fast, model:
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True))
    assert torch.equal(results[0]["sequences"], results[1]["sequences"])
    if "logits" in results[1]:
        assert relative_error(*(torch.cat(result["logits"]) for result in results)) < 1e-4
    assert (fast.fallbacks, fast.eager_calls) == ([], 0)
    return results


def assert_no_aten_arithmetic(fast, inputs, **options):
    """In any call of the model or of its encoder."""
    call = CompiledFunction.__call__

    def marked(*args, **kwargs):
        with torch.profiler.record_function("compiled"):
            return call(*args, **kwargs)

    with mock.patch.object(CompiledFunction, "__call__", marked), torch.profiler.profile() as profile:
        fast.generate(**inputs, **options)
    calls = [event for event in profile.events() if event.name == "compiled"]
    assert len(calls) > 2
    assert {child.name for call in calls for child in call.cpu_children} <= VIEWS


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("llama", 4),
        ("t5", 3),
        *(pytest.param(*case, marks=slow) for case in [("gpt2", 4), ("mistral", 6), ("gemma2", 6)]),
    ],
)
def test_a_few_programs_serve_every_way_of_generating(name, most):
    fast, model = tiny(name)
    cases = [
        (prompt(1, 1), {}),
        (prompt(1, 5), {"max_new_tokens": 70}),
        (prompt(3, 7, padding=2), {}),
        (prompt(2, 12, padding=5), {"num_beams": 3}),
        (prompt(2, 3), {"do_sample": True, "num_return_sequences": 2}),
        (prompt(1, 40), {}),
    ]
    for inputs, options in cases:
        assert_generates_alike(fast, model, inputs, **{"max_new_tokens": 10} | options)
    assert len(fast.programs) <= most
    assert_no_aten_arithmetic(fast, prompt(1, 4), max_new_tokens=4)


def test_a_conversation_goes_on_from_a_copy_of_its_cache():
    fast, model = tiny("llama")
    first = assert_generates_alike(fast, model, prompt(1, 6), max_new_tokens=5)
    for _ in range(2):
        longer = torch.cat([first[0].sequences, prompt(1, 4)["input_ids"]], 1)
        caches = [copy.deepcopy(result.past_key_values) for result in first]
        ours, theirs = (
            each.generate(longer, cache=cache, max_new_tokens=6)
            for each, cache in zip((fast, model), caches, strict=True)
        )
        assert torch.equal(ours, theirs)
    assert len(fast.programs) <= 4


def test_prefill_skips_the_scores_of_the_future():
    fast, _ = tiny("llama")
    fast.generate(**prompt(1, 3), max_new_tokens=1)
    flags = [[node.args[-1] for node in p.graph.nodes if str(node.primitive) == "attention"] for p in fast.programs]
    assert [True, True] in flags


@slow
@pytest.mark.parametrize(
    "options",
    [{"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=["crops", "static cache", "no cache"],
)
def test_other_ways_of_caching(options):
    model = tiny("llama")[1]
    fast = anyshape.compile(model)
    for length in 9, 14, 5:
        assert_generates_alike(fast, model, prompt(1, length), max_new_tokens=20, **options)
    assert len(fast.programs) <= 4


@slow
def test_a_cache_that_the_model_makes_is_returned():
    model = tiny("llama")[1]
    fast = anyshape.compile(model)
    with torch.no_grad():
        for _ in range(2):
            ours = theirs = None
            for length in 4, 1, 2, 1:
                tokens = prompt(2, length)["input_ids"]
                result, expected = fast(tokens, cache=ours), model(tokens, cache=theirs)
                ours, theirs = result.past_key_values, expected.past_key_values
                assert relative_error(result.logits, expected.logits) < 1e-4
    assert (len(fast.programs), fast.eager_calls) == (2, 0)


@slow
@pytest.mark.parametrize("name", [SMOLLM, GPT2, T5])
def test_a_real_model_gives_eagers_tokens(name):
    kind = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = [f"translate English to German: {text}" for text in PROMPTS] if name == T5 else PROMPTS
    fast, one, batch = (
        anyshape.compile(model),
        *(tokenizer(x, padding=True, return_tensors="pt") for x in (prompts[0], prompts)),
    )
    for inputs, options in (one, {}), (batch, {}), (batch, {"num_beams": 2}), (one, {"do_sample": True}):
        assert_generates_alike(fast, model, inputs, max_new_tokens=8, **options)
    assert len(fast.programs) <= 4
    assert_no_aten_arithmetic(fast, one, min_new_tokens=4, max_new_tokens=4)


@slow
def test_whisper_gives_eagers_tokens():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    extract, fast = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny"), anyshape.compile(model)
    time = torch.arange(32000) / 16000
    sounds = [(torch.sin(2000 * time * (1 + time)) * torch.sin(9 * time)).numpy(), torch.randn(9000).numpy() / 9]
    one, batch = (extract(x, sampling_rate=16000, return_tensors="pt") for x in (sounds[:1], sounds))
    for inputs, options in (one, {}), (batch, {"language": "en"}), (one, {"language": "en", "num_beams": 2}):
        assert_generates_alike(fast, model, inputs, max_new_tokens=6, **options)
    assert fast.get_encoder().programs and len(fast.programs) <= 4
    assert_no_aten_arithmetic(fast, one, language="en", min_new_tokens=4, max_new_tokens=4)


@slow
def test_pipelines_take_a_compiled_model():
    for task, name, options in (
        ("text-generation", GPT2, {"max_new_tokens": 6, "do_sample": False}),
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", {}),
    ):
        eager = transformers.pipeline(task, name)
        fast = anyshape.compile(eager.model)
        ours = transformers.pipeline(task, model=fast, tokenizer=eager.tokenizer)(PROMPTS, **options)
        for got, wanted in zip(ours, eager(PROMPTS, **options), strict=True):
            assert got == (wanted if options else wanted | {"score": pytest.approx(wanted["score"], abs=1e-5)})
        assert fast.programs and (fast.fallbacks, fast.eager_calls) == ([], 0)


@slow
def test_a_sentence_transformer_takes_a_compiled_model():
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    expected = encoder.encode(PROMPTS)
    encoder[0].model = fast = anyshape.compile(encoder[0].model)
    for count in 3, 1, 2:
        assert relative_error(encoder.encode(PROMPTS[:count]), expected[:count]) < 1e-4
    assert (len(fast.programs), fast.fallbacks, fast.eager_calls) == (1, [], 0)
