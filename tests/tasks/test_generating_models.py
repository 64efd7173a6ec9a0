"""Greedy tokens from the files of many architectures, against transformers' own."""

import numpy as np
import pytest
import torch
import transformers
from generating import assert_alike, assert_alike_without_torch, exported, prompt, small_model

import anyshape
from anyshape import load
from anyshape.call.state import Block
from anyshape.frontends.torch.interop.generation import check_generation, export_generation
from anyshape.tasks.generation import TokenGenerator

pytestmark = [
    pytest.mark.skipif("config.getoption('--on-gpu')", reason="a loaded state needs a CPU"),
    pytest.mark.filterwarnings("ignore:Using the model-agnostic default"),
]
slow = pytest.mark.slow
ARCHITECTURES = """
    llama mistral gemma2 gemma3_text qwen2 qwen3 phi phi3 gpt2 gpt_neo gpt_neox gptj opt bloom falcon mpt cohere granite
    olmo2 stablelm starcoder2 xglm biogpt codegen ctrl gpt_bigcode mixtral qwen3_moe gpt_oss deepseek_v3 lfm2 mamba
    mamba2 jamba qwen3_next t5 bart marian m2m_100 pegasus t5gemma
"""
TEXTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived", "One, two,"]


def calls_for(model):
    greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": 14}
    calls = [prompt(model, 1, 1), prompt(model, 3, 13, 5), prompt(model, 2, 5, 1), prompt(model, 1, 5)]
    calls[-1]["input_ids"][0, 1] = model.generation_config.pad_token_id or 0  # The mask shows it all the same.
    calls.insert(2, prompt(model, 1, 21))
    calls[1]["no_repeat_ngram_size"] = 1  # A random model may repeat one token, which would test little.
    if not model.config.is_encoder_decoder:
        so_far = model.generate(**calls[-1], **greedy)
        longer = torch.cat([so_far, prompt(model, 1, 4)["input_ids"]], 1)
        calls.append({"input_ids": longer, "attention_mask": torch.ones_like(longer)})
    return [call | greedy for call in calls]


@slow
@pytest.mark.parametrize("model_type", ARCHITECTURES.split())
def test_a_small_architecture_gives_transformers_tokens(model_type, tmp_path, run_python):
    model = small_model(model_type)
    path = exported(model, tmp_path / "model.anyshape")
    assert_alike_without_torch(run_python, path, model, calls_for(model), is_optimised=False)


@pytest.fixture
def blocks(monkeypatch):
    """It has an item for each time that a cache was copied."""
    made, make = [], Block.__init__
    monkeypatch.setattr(Block, "__init__", lambda *args: made.append(make(*args)))
    return made


@slow
def test_a_sliding_window_slides_in_place(tmp_path, blocks):
    model = small_model("mistral")
    generator = TokenGenerator(load(exported(model, tmp_path / "model.anyshape")))
    assert_alike(generator, model, **prompt(model, 1, 3), max_new_tokens=30, min_new_tokens=30)
    assert len(blocks) == 1


@pytest.mark.slow
def test_an_encoder_decoder_takes_a_padded_batch_and_a_start(tmp_path):
    model = small_model("t5")
    generator = TokenGenerator(load(exported(model, tmp_path / "model.anyshape")))
    assert (generator.is_encoder_decoder, generator.main_input) == (True, "input_ids")
    assert_alike(generator, model, **prompt(model, 3, 9, 4), max_new_tokens=12)
    assert_alike(generator, model, **prompt(model, 2, 5, 1), decoder_input_ids=torch.tensor([[7, 8], [9, 9]]))


def test_a_model_that_cannot_be_exported_gets_the_reason():
    model = small_model("openai-gpt")
    with pytest.raises(anyshape.UnsupportedError, match=r"OpenAIGPTLMHeadModel cannot generate.*takes no cache"):
        export_generation(model, [prompt(model, 2, 6)])


def test_a_model_whose_loop_changes_its_inputs_is_refused():
    class Shifted(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids // 2, **kwargs)

    (model := small_model("llama")).__class__ = Shifted
    with pytest.raises(anyshape.UnsupportedError, match="gives it other inputs"):
        export_generation(model, [prompt(model, 2, 6)])


@slow
def test_a_model_that_loops_over_chunks_takes_a_prompt_of_any_length(tmp_path):
    def in_chunks(module, args, result):
        return torch.cat([result[:, 50 * at : 50 * at + 50] for at in range((result.shape[1] + 49) // 50)], 1)

    (model := small_model("llama")).model.embed_tokens.register_forward_hook(in_chunks)
    generator = TokenGenerator(load(exported(model, tmp_path / "model.anyshape")))
    assert_alike(generator, model, **prompt(model, 2, 640, 7), max_new_tokens=6)


@slow
def test_longrope_generates_up_to_where_its_frequencies_change(tmp_path):
    config = small_model("phi3").config
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 32}
    config.rope_parameters |= factors | {"rope_type": "longrope"}
    config.original_max_position_embeddings, config.initializer_range = 32, 0.3
    model = transformers.Phi3ForCausalLM(config).eval()
    generator, inputs = TokenGenerator(load(exported(model, tmp_path / "model.anyshape"))), prompt(model, 2, 20, 3)
    assert_alike(generator, model, **inputs, max_new_tokens=13, min_new_tokens=13)
    with pytest.raises(anyshape.ShapeError, match="context length is 32"):
        generator.generate(**inputs, max_new_tokens=14, min_new_tokens=14)


@slow
@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_bfloat16_runs_and_chooses_nearly_as_eager_does(model_type, tmp_path):
    model = small_model(model_type).bfloat16()
    check_generation(model, TokenGenerator(load(exported(model, tmp_path / "model.anyshape"))), tolerance=0.05)


@slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"])
def test_a_pretrained_model_gives_transformers_tokens(name, tmp_path, run_python):
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right" if "t5" in name else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [f"translate English to German: {text}" for text in TEXTS] if "t5" in name else TEXTS
    one, batch = (dict(tokenizer(x, padding=True, return_tensors="pt")) for x in (texts[0], texts))
    calls = [one | {"max_new_tokens": 40}, batch, batch | {"max_new_tokens": 12, "repetition_penalty": 1.3}]
    assert_alike_without_torch(run_python, exported(model, tmp_path / "model.anyshape"), model, calls)


@slow
def test_whisper_gives_transformers_tokens(tmp_path, run_python):
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    extract, time = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny"), np.arange(32000) / 16000
    sounds = [np.sin(2000 * time * (1 + time)) * np.sin(9 * time), np.random.default_rng(0).normal(size=9000) / 9]
    one, batch = (dict(extract(x, sampling_rate=16000, return_tensors="pt")) for x in (sounds[:1], sounds))
    calls = [
        one | {"max_new_tokens": 20},
        batch | {"max_new_tokens": 12},
        batch | {"language": "en", "max_length": 9},
        batch | {"language": ["french", "<|de|>"], "task": "translate", "max_new_tokens": 8},
        one | {"task": "transcribe", "max_new_tokens": 8, "min_new_tokens": 8},
        one | {"decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]), "max_new_tokens": 8},
    ]
    assert_alike_without_torch(run_python, exported(model, tmp_path / "model.anyshape", one), model, calls)


def test_a_model_that_keeps_its_state_in_attributes_is_refused_and_left_as_it_was():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "lru_width": 32, "num_attention_heads": 2, "vocab_size": 99}
    model = transformers.RecurrentGemmaForCausalLM(transformers.RecurrentGemmaConfig(num_hidden_layers=3, **sizes))
    prompt = torch.randint(3, 99, (1, 5))
    expected = model.eval().generate(prompt, max_new_tokens=3)
    with pytest.raises(anyshape.UnsupportedError, match="keeps state in a Python attribute"):
        export_generation(model, [{"input_ids": prompt}])
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
