"""`generate`, `stream` and `anyshape run --prompt` of an exported file, against transformers."""

import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import assert_close, raises_saying

import anyshape

pytestmark = pytest.mark.usefixtures("no_grad")

MESSAGES = [{"role": "system", "content": "Größe"}, {"role": "user", "content": "The quick fox"}]
EXAMPLE = Path(__file__).parents[3] / "examples/chat.py"


def answer(model, tokenizer, inputs, **options):
    """Returns the new tokens of transformers, and their text."""
    ids = model.generate(**inputs, **options)[
        0, 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :
    ]
    return ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True)


def chat_inputs(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


@pytest.fixture(scope="module")
def decoder(tiny, tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("decoder") / "model",
        tiny.tokenizer("bytes", chat_template=tiny.template),
    )
    model = tiny.save(folder, transformers.LlamaForCausalLM, tokenizer, max_position_embeddings=96)
    path, said = tiny.export(folder)
    assert "warning" not in said and "on real text" in said and "generate: " in said
    return anyshape.load(path), model, tokenizer, path


def test_stream_gives_the_text_of_transformers(decoder):
    ours, model, tokenizer, _ = decoder
    for prompt, inputs in (
        (MESSAGES, chat_inputs(tokenizer, MESSAGES)),
        ("a fox", tokenizer("a fox", return_tensors="pt")),
    ):
        pieces = list(ours.stream(prompt, max_new_tokens=24, min_new_tokens=24))
        assert "".join(pieces) == answer(model, tokenizer, inputs, max_new_tokens=24, min_new_tokens=24)[1]
        assert len(pieces) > 5 and all(pieces)


def test_stream_goes_on_to_the_end_of_the_context_and_takes_a_seed(decoder):
    ours, model, tokenizer, _ = decoder
    inputs = tokenizer("a fox", return_tensors="pt")
    expected = answer(model, tokenizer, inputs, max_length=96, eos_token_id=None)[1]
    assert "".join(ours.stream("a fox", eos_token_id=None)) == expected
    texts = ["".join(ours.stream(MESSAGES, temperature=0.7, seed=seed, min_new_tokens=9)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_stop_strings(decoder):
    ours, model, tokenizer, _ = decoder
    tokenizer.padding_side = "left"
    inputs = tokenizer(["The quick brown fox", "a"], padding=True, return_tensors="pt")
    assert_close(ours.tokenize(["The quick brown fox", "a"]), dict(inputs))
    letters = tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    options = {"max_new_tokens": 20, "suppress_tokens": [n for n in range(len(tokenizer)) if n not in letters]}
    whole = ours.decode(ours.generate(**inputs, **options)[:, -20:])
    assert whole == tokenizer.batch_decode(model.generate(**inputs, **options)[:, -20:])
    for stops in whole[0][5:8], [whole[0][9:11], whole[1][3:6]], ["x" + whole[0][0], whole[1][2]]:
        expected = model.generate(**inputs, **options, stop_strings=stops, tokenizer=tokenizer)
        assert_close(ours.generate(**inputs, **options, stop_strings=stops), expected)
        assert (expected[:, -1] == 0).any() or expected.shape[1] < inputs["input_ids"].shape[1] + 20
    text = "".join(ours.stream("The quick brown fox", **options, stop_strings=(stop := whole[0][5:8])))
    assert text == whole[0].partition(stop)[0]


@pytest.mark.slow
def test_run_streams_the_answer_to_a_prompt(decoder, tiny):
    ours, model, tokenizer, path = decoder
    limit = "--max-new-tokens", 12
    for words, text, inputs in [
        (["--prompt", "The quick fox", "--system", "Größe"], None, chat_inputs(tokenizer, MESSAGES)),
        (["--prompt", "-"], "The quick fox", chat_inputs(tokenizer, MESSAGES[1:])),
        (["--prompt", "a fox", "--raw"], None, tokenizer("a fox", return_tensors="pt")),
    ]:
        expected = answer(model, tokenizer, inputs, max_new_tokens=12)[1]
        assert tiny.command("run", path, *words, *limit, input=text).stdout_bytes.decode() == f"{expected}\n"
    sampling = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 4}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    expected = "".join(ours.stream(MESSAGES[1:], max_new_tokens=12, **sampling)).partition("e")[0]
    said = tiny.command("run", path, "--prompt", "The quick fox", *limit, *words, "--stop", "e").stdout_bytes.decode()
    assert said.rstrip("\n") == expected.rstrip("\n") != ""


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "give INPUTS and --output, or give --prompt"),
        (["in.npz"], 2, "give INPUTS and --output"),
        (["in.npz", "--prompt", "a"], 2, "neither INPUTS nor --output"),
        (["in.npz", "-o", "out.npz", "--seed", "0"], 2, "it needs --prompt"),
        (["--prompt", "a", "--raw", "--system", "b"], 1, "--system needs a chat template"),
        (["--prompt", "a", "--top-p", "2"], 1, "top_p must be"),
        (["--prompt", "a", "--option", "num_beams=4"], 1, "num_beams=4 is not supported"),
        (["--prompt", "a", "--option", "beams"], 2, "not a name and a value"),
        (["--prompt", "fox " * 99], 1, "context length is 96"),
    ],
)
def test_run_names_a_mistake(decoder, tiny, words, status, cause):
    assert cause in " ".join(tiny.command("run", decoder[3], *words, status=status).output.replace("│", "").split())


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "the prompt has no tokens"),
        ([], {}, "must be a string or a list of messages"),
        (["a"], {}, "must be a string or a list of messages"),
        ([{"role": "tool", "content": "a"}], {}, "no tools here"),
        ("a", {"tools": []}, "are for a chat template"),
        ("a", {"stop_strings": [""]}, "strings that are not empty"),
        ("a", {"num_return_sequences": 2}, "gives one text"),
        ("a", {"temprature": 1}, "no option 'temprature'"),
    ],
)
def test_stream_refuses_at_once(decoder, prompt, options, cause):
    with raises_saying(anyshape.ArgumentError, cause):
        decoder[0].stream(prompt, **options)


@pytest.mark.slow
def test_a_stream_keeps_its_model_alive_and_nothing_else_does(decoder):
    expected = list(decoder[0].stream("a", max_new_tokens=5))
    pieces = (model := pickle.loads(pickle.dumps(decoder[0]))).stream("a", max_new_tokens=5)
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert list(pieces) == expected and reference() is None
    finally:
        gc.enable()


def test_a_direct_call_and_the_listing(decoder, tiny):
    ours, model, _, path = decoder
    inputs = {name: torch.from_numpy(x) for name, x in ours.tokenize([MESSAGES, MESSAGES]).items()}
    assert_close(ours(**inputs).logits, model(**inputs).logits)
    for text in str(ours), tiny.command("inspect", path).output:
        assert "generate, stream" in text and len(text.splitlines()) <= 24 and len(text) < 1500
    with raises_saying(anyshape.ArgumentError, "takes token ids, and not text"):
        ours.generate("a fox")


def test_a_model_that_cannot_generate_from_a_file_is_written_without_that(decoder, tiny, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise anyshape.UnsupportedError("its cache is odd")

    monkeypatch.setattr("anyshape.frontends.torch.interop.generation.export_generation", refuse)
    said = tiny.command("export", decoder[3].with_suffix(""), "-o", tmp_path / "file").output
    assert "warning: the file has no generate() or stream(): its cache is odd" in said
    bare = anyshape.load(tmp_path / "file")
    assert not hasattr(bare, "generate")
    assert_close(bare(**bare.tokenize("a fox")).logits, decoder[0](**bare.tokenize("a fox")).logits)


@pytest.mark.slow
def test_the_example_chats_without_torch(decoder):
    _, model, tokenizer, path = decoder
    script = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    command, messages = [sys.executable, "-c", script, path, "--max-new-tokens", "5"], []
    said = subprocess.run(command, input=b"a\nb\n", capture_output=True, check=True).stdout.decode()
    for text in "ab":
        messages.append({"role": "user", "content": text})
        reply = answer(model, tokenizer, chat_inputs(tokenizer, messages), max_new_tokens=5)[1]
        messages.append({"role": "assistant", "content": reply})
    assert said == "".join(f"{message['content']}\n" for message in messages[1::2])


@pytest.mark.slow
def test_smollm2(tiny, tmp_path):
    tiny.command("export", name := "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", tmp_path / "file")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(name), [{"role": "user", "content": "说你好 🙂"}]
    expected = answer(model, tokenizer, chat_inputs(tokenizer, messages), max_new_tokens=40)[1]
    assert "".join(anyshape.load(tmp_path / "file").stream(messages, max_new_tokens=40)) == expected


@pytest.mark.slow
def test_t5(tiny, tmp_path):
    tiny.command("export", name := "google-t5/t5-small", "-o", tmp_path / "file")
    model, tokenizer = (
        x.from_pretrained(name) for x in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer)
    )
    prompt = "translate English to French: Is the house warm? It is very cold, isn't it!"
    expected = answer(model, tokenizer, tokenizer(prompt, return_tensors="pt"), max_new_tokens=99)[1]
    assert tiny.command("run", tmp_path / "file", "--prompt", prompt).stdout == f"{expected}\n"


@pytest.mark.slow
def test_whisper(tiny, tmp_path):
    tiny.command("export", name := "openai/whisper-tiny", "-o", tmp_path / "file")
    model, processor = (
        x.from_pretrained(name) for x in (transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor)
    )
    sound = np.sin(np.arange(32000) ** 1.3 / 50).astype(np.float32)
    inputs = processor(sound, sampling_rate=16000, return_tensors="pt")
    expected, ours = answer(model, processor.tokenizer, inputs, max_new_tokens=12)[1], anyshape.load(tmp_path / "file")
    for features in inputs.input_features, inputs.input_features[0].numpy():
        assert "".join(ours.stream(features, max_new_tokens=12)) == expected != ""
    assert ours.decode(processor.tokenizer("<|0.00|> Hi<|1.00|>")["input_ids"]) == " Hi"
    with raises_saying(anyshape.ArgumentError, "takes input_features as an array"):
        ours.stream("Hello")
