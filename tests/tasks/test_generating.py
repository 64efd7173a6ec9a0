"""The options of generation, and the loop's promises, on one small decoder."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from generating import as_arrays, assert_alike, assert_alike_without_torch, exported, prompt
from support import assert_close

import anyshape
from anyshape import load
from anyshape.frontends.torch.interop.generation import check_generation
from anyshape.frontends.torch.interop.generation.sampler import choose
from anyshape.saved.load import LoadedFunction
from anyshape.shapes import evaluate
from anyshape.tasks.generation import TokenGenerator
from anyshape.tasks.generation.decoding import Decoding
from anyshape.tasks.generation.history import History
from anyshape.tasks.generation.options import resolve
from anyshape.tasks.generation.rules import Rules

pytestmark = [
    pytest.mark.skipif("config.getoption('--on-gpu')", reason="a loaded state needs a CPU"),
    pytest.mark.filterwarnings("ignore:Using the model-agnostic default"),
]
CONTEXT = 700


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    rest = {"num_hidden_layers": 2, "initializer_range": 0.3, "max_position_embeddings": CONTEXT}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens, **rest)).eval()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return exported(model, tmp_path_factory.mktemp("generating") / "model.anyshape")


@pytest.fixture(scope="module")
def loaded(path):
    return load(path)


@pytest.fixture
def generator(loaded):
    return TokenGenerator(loaded)


@pytest.fixture
def fed(monkeypatch):
    """The numbers of tokens that were given to the model, apart from repeated steps."""
    counts, feed = [], Decoding.feed
    monkeypatch.setattr(Decoding, "feed", lambda s, x, c: counts.append(x.shape[1] - s.length) or feed(s, x, c))
    return counts


def with_defaults(loaded, monkeypatch, **defaults):
    description = json.loads(loaded.attachments["generation"])
    description["defaults"] |= defaults
    monkeypatch.setitem(loaded.attachments, "generation", json.dumps(description))
    return TokenGenerator(loaded)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 15},
        {"max_new_tokens": 30, "eos_token_id": list(range(20, 30))},
        {"max_new_tokens": 30, "eos_token_id": list(range(10, 50)), "min_new_tokens": 6, "pad_token_id": 3},
        {"max_new_tokens": 30, "eos_token_id": list(range(10, 50)), "min_length": 14},
        {"max_new_tokens": 30, "repetition_penalty": 1.7},
        {"max_new_tokens": 60, "no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(30)), "begin_suppress_tokens": list(range(30, 60))},
        {"max_new_tokens": 5, "forced_bos_token_id": 7, "forced_eos_token_id": 9},
        {"max_new_tokens": 30, "bad_words_ids": [[5], *([a, b] for a in range(64) for b in range(a % 3, 64, 3))]},
    ],
    ids=lambda options: "-".join(options),
)
def test_greedy_options_give_transformers_tokens(generator, model, options):
    for inputs in prompt(model, 1, 1), prompt(model, 2, 7), prompt(model, 3, 9, 4):
        assert_alike(generator, model, **inputs, **options)


def test_a_long_text_outgrows_its_first_buffers(generator, model):
    inputs = prompt(model, 2, 5, 2)
    tokens = torch.from_numpy(generator.generate(**as_arrays(inputs), max_new_tokens=640))
    logits = model(tokens[:1, 2:]).logits[0, 2:-1].detach()
    assert (logits.amax(1) - logits.gather(1, tokens[0, 5:, None])[:, 0]).max() < 1e-3


def test_inputs_come_in_any_form(generator, model):
    tokens = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    expected = assert_alike(generator, model, input_ids=tokens, max_new_tokens=4).tolist()
    for given in tokens, tokens.tolist(), tokens.numpy().astype(">i2"), np.asfortranarray(tokens):
        assert generator.generate(given, attention_mask=tokens > 0, max_new_tokens=np.int64(4)).tolist() == expected
    assert_alike(generator, model, max_new_tokens=4)


def test_the_file_serves_direct_calls_and_compiles_only_what_is_used(path, model):
    loaded, inputs = load(path), prompt(model, 3, 11, 2)
    assert_close(loaded(**as_arrays(inputs), use_cache=False).logits[1:], model(**inputs).logits[1:].detach())
    packed = len(loaded._weights.results)
    next(TokenGenerator(loaded).steps([[4, 5]]))
    assert [name for name in loaded.function_names if loaded.function(name)._variants] == ["prompt"]
    assert len(loaded._weights.results) == packed


def test_a_step_attends_to_the_cache_in_place_and_a_prompt_has_one_row_of_logits(generator, loaded):
    (step,), (first,) = (loaded.function(name).programs for name in ("step", "prompt"))
    kernels = [type(launch.kernel).__name__ for launch in step.schedule.launches]
    assert (kernels.count("AttentionKernel"), len(step.appends)) == (2, 4)
    sizes = dict.fromkeys((*step.schedule.symbols, *step.graph.inner_symbols), 1) | {
        step.appends[0].buffer.before: 2000
    }
    one_layers_keys = 2000 * 16 * 4
    assert max(evaluate(size, sizes) for size in step.schedule.memory.slot_bytes) < one_layers_keys / 8
    head = [node for node in first.graph.nodes if str(node.primitive) == "matmul"][-1]
    assert [evaluate(size, dict.fromkeys(first.graph.symbols, 9)) for size in head.result.sizes] in (
        [9, 64],
        [9, 1, 64],
    )


@pytest.mark.slow
def test_it_needs_no_torch(path, model, run_python):
    assert_alike_without_torch(run_python, path, model, [prompt(model, 1, 4), prompt(model, 2, 6, 3)])


def transformers_probabilities(scores, tokens, temperature=1.0, top_k=50, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or scores.shape[1]),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(processors)(tokens, scores.clone())[0].double().softmax(0).numpy()


def assert_drawn_from(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    bins = np.where(expected < 8, -1, np.arange(len(expected)))[expected > 0] + 1
    counts, expected = (np.bincount(bins, x[expected > 0]) for x in (counts, expected))
    assert (
        np.count_nonzero(expected) == 1 or scipy.stats.chisquare(counts[expected > 0], expected[expected > 0])[1] > 1e-3
    )


SAMPLING = [
    {"temperature": 1.5},
    {"top_k": 5, "repetition_penalty": 2.0},
    {"top_k": 0, "temperature": 2.0},
    {"top_k": 0, "top_p": 0.8, "temperature": 1.3},
    {"top_k": 20, "top_p": 0.6, "temperature": 3.0},
    {"top_k": 0, "top_p": 0.0},
    {"min_p": 0.1},
]


@pytest.mark.parametrize("options", SAMPLING, ids=str)
def test_sampling_follows_transformers_distribution(generator, model, options):
    start = prompt(model, 1, 6)["input_ids"]
    drawn = generator.generate(start, do_sample=True, max_new_tokens=3, num_return_sequences=3000, seed=1, **options)
    for length in 6, 7, 8:  # These come from the prompt, from a step, and from a repeated one.
        probabilities = transformers_probabilities(model(start).logits[:, -1].detach(), start, **options)
        assert_drawn_from(drawn[:, length], probabilities)
        drawn = drawn[drawn[:, length] == probabilities.argmax()]
        start = torch.from_numpy(drawn[:1, : length + 1])


def test_a_large_vocabulary_with_ties_is_sampled_as_in_transformers():
    fast, seen = anyshape.compile(choose), torch.arange(40)[None]
    for options in SAMPLING:
        scores = torch.randn(1, 1000) * 2
        scores = scores if "top_p" in options else scores.mul(4).round() / 4
        rules = Rules(resolve({}, options | {"do_sample": True, "seed": 2}), 1000, np.ones((4000, 40)), 99)
        choice = [
            torch.from_numpy(x) if isinstance(x, np.ndarray) else x
            for x in rules.choice(History(seen.expand(4000, 40).numpy()))
        ]
        assert_drawn_from(
            fast(scores.repeat(4000, 1), *choice).numpy(), transformers_probabilities(scores, seen, **options)
        )
    assert len(fast.programs) == 1


def test_a_seed_repeats_a_sample_and_a_temperature_asks_for_one(generator):
    texts = [generator.generate([[4, 5]], temperature=1.2, seed=seed).tolist() for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1] and len({str(text) for text in texts}) == 4
    greedy = generator.generate([[4, 5]]).tolist()
    assert generator.generate([[4, 5]], do_sample=True, temperature=0).tolist() == greedy
    assert generator.generate([[4, 5]], do_sample=False, temperature=2).tolist() == greedy


def test_the_models_defaults_apply_and_one_that_is_lacking_is_an_error(loaded, model, monkeypatch):
    inputs, defaults = prompt(model, 1, 4), {"repetition_penalty": 1.5, "max_new_tokens": 25, "eos_token_id": [3, 9]}
    generator = with_defaults(loaded, monkeypatch, **defaults, num_beams=4, stop_strings=["."])
    assert (generator.end_tokens, generator.default_stop_strings) == ((3, 9), (".",))
    with pytest.raises(anyshape.UnsupportedError, match=r"(?s)own default is num_beams=4.*pass num_beams=1"):
        generator.generate(**inputs)
    with pytest.raises(anyshape.UnsupportedError, match="own default is stop_strings"):
        generator.generate(**inputs, num_beams=1)
    actual = generator.generate(**inputs, num_beams=1, stopping=lambda row, tokens: False)
    assert actual.tolist() == model.generate(**inputs, **defaults).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"typical_p": 0.5}, "typical_p=0.5 is not supported"),
        ({"temprature": 0.5}, "did you mean 'temperature'"),
        ({"top_p": 2}, "top_p must be a number from 0 to 1"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"max_length": 2}, "the prompt has 2 tokens, and max_length is 2"),
        ({"num_return_sequences": 2}, "only one result"),
        ({"language": "en"}, "only a speech model"),
        ({"input_ids": [4, 5]}, "must have 2 axes"),
        ({"input_ids": [[]]}, "is empty"),
        ({"input_ids": [[4], [4, 5]]}, "differ in length"),
        ({"input_ids": [[0.5]]}, "whole numbers"),
        ({"input_ids": "Hello"}, "lists of numbers"),
        ({"input_ids": [[-1]]}, "-1, which is not a token"),
        ({"input_ids": [[64]]}, "64"),
        ({"attention_mask": [[1, 0]]}, "padded on the right"),
        ({"attention_mask": [[1]]}, r"must have the shape \[1, 2\]"),
        ({"input_ids": [[4] * (CONTEXT + 1)]}, f"context length is {CONTEXT}"),
        ({"max_new_tokens": CONTEXT}, f"context length is {CONTEXT}"),
        ({"max_new_tokens": CONTEXT, "eos_token_id": 99}, "reached 701 tokens without ending"),
        ({"do_sample": True, "suppress_tokens": range(64)}, "no token can follow"),
    ],
)
def test_bad_input_gets_a_clear_error(generator, call, message):
    with pytest.raises(anyshape.Error, match=message):
        generator.generate(**{"input_ids": [[4, 5]]} | call)


def test_steps_yields_each_token_and_stopping_ends_a_row(generator, model):
    inputs = prompt(model, 2, 5)
    expected = model.generate(**inputs, max_new_tokens=6)[:, 5:]
    expected[0, 2:] = 0
    steps = generator.steps(**inputs, stopping=lambda row, new: len(new) == (2, 6)[row], max_new_tokens=40)
    assert [x.tolist() for x in steps] == expected.T.tolist()


@pytest.mark.parametrize("padding", [0, 3])
def test_a_conversation_feeds_only_what_is_new(generator, model, fed, padding):
    inputs = prompt(model, 2, 40, padding)

    def turn(tokens):
        fed.clear()
        mask = torch.ones_like(tokens)
        mask[0, :padding] = 0
        return assert_alike(generator, model, input_ids=tokens, attention_mask=mask, max_new_tokens=6), fed[0]

    more, (first, count) = prompt(model, 2, 4)["input_ids"] + 1, turn(inputs["input_ids"])
    assert (count, turn(inputs["input_ids"])[1]) == (40, 40)
    assert [turn(torch.cat([first, more], 1))[1] for _ in range(2)] == [5, 5]
    assert turn(torch.cat([first[:, :35], 64 - first[:, 35:38]], 1))[1] <= 3
    assert turn(first[:, :34])[1] == 1
    assert turn(torch.cat([first[:, :9], more], 1))[1] == 13


def test_closing_and_ctrl_c_leave_it_usable(generator, model):
    inputs = prompt(model, 1, 40)
    steps = generator.steps(**inputs, max_new_tokens=50)
    new = [next(steps) for _ in range(5)]
    steps.close()
    longer = torch.cat([inputs["input_ids"], torch.tensor(np.array(new)).T, torch.tensor([[7, 8]])], 1)
    assert_alike(generator, model, input_ids=longer)
    with pytest.raises(KeyboardInterrupt):
        generator.generate(
            longer, stopping=lambda row, new: len(new) == 4 and signal.default_int_handler(signal.SIGINT, None)
        )
    assert_alike(generator, model, input_ids=longer)


def test_threads_share_a_generator(generator, model):
    start = prompt(model, 1, 34)["input_ids"]
    prompts = [torch.cat([start, prompt(model, 1, 1 + n % 4)["input_ids"]], 1) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: generator.generate(x.numpy(), max_new_tokens=12).tolist(), prompts * 3))
    assert actual == [model.generate(x, max_new_tokens=12).tolist() for x in prompts] * 3


def test_the_check_passes_the_model_and_no_other(generator, model):
    check_generation(model, generator, tolerance=1e-5)
    with pytest.raises(anyshape.Error, match="below eager's best"):
        check_generation(type(model)(model.config).eval(), generator, tolerance=1e-2)


@pytest.mark.parametrize("change", [{"vocabulary": -1}, {"growing": {"keys": -1}}, {"context": "7"}, {"beams": 1}])
def test_a_malformed_description_is_refused(loaded, change):
    container = loaded.container()
    text = json.dumps(json.loads(container.attachments["generation"]) | change)
    with pytest.raises(anyshape.ArchiveError):
        TokenGenerator(LoadedFunction(container._replace(attachments=container.attachments | {"generation": text})))
