"""`encode` and `predict` of an exported file, against sentence-transformers."""

import gc
import json
import pickle
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import assert_close, raises_saying, relative_error

import anyshape
from anyshape.archive import ContainerFile, write_container

TEXTS = [
    "The Quick fox",
    "",
    "Größe 你好 🙂 привет",
    "dog " * 300,
    " ",
    "</s> it's TRUE",
    "a",
    "over the lazy dog, I'm sure",
]
PAIRS = [(first, second) for first in TEXTS[:4] for second in TEXTS[1:5]]
PROMPTS = {"query": "Query: ", "document": "passage: ", "long": "How do I reset my password? "}
MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"


def assert_same(actual, expected):
    assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def saved_pipeline(tiny, folder, after, kind=transformers.BertModel, tokenizer=None, config=(), **options):
    tiny.save(folder / "base", kind, tokenizer or tiny.tokenizer("words"), **dict(config))
    first = modules.Transformer(str(folder / "base"), max_seq_length=24, do_lower_case=True)
    SentenceTransformer(modules=[first, *after], **options).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture(scope="module")
def embedder(tiny, tmp_path_factory):
    after = [
        modules.Pooling(16, MODES, include_prompt=False),
        modules.Dense(96, 12),
        modules.Dropout(),
        modules.LayerNorm(12),
        modules.Dense(12, 10, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    options = {"prompts": PROMPTS, "default_prompt_name": "long", "truncate_dim": 8}
    folder = saved_pipeline(tiny, tmp_path_factory.mktemp("embedder"), after, **options)
    path, said = tiny.export(folder)
    assert "warning" not in said and said.count("encode() of") == 3
    return anyshape.load(path), SentenceTransformer(str(folder)), path


@pytest.fixture(scope="module")
def reranker(tiny, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("reranker") / "model", tiny.tokenizer("words", model_max_length=20)
    tiny.save(folder, transformers.DistilBertForSequenceClassification, tokenizer, hidden_dim=32, id2label={0: "fit"})
    return anyshape.load(tiny.export(folder)[0]), CrossEncoder(str(folder)), folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 1},
        {"batch_size": 3, "prompt_name": "query"},
        {"prompt": ""},
        {"prompt": "the " * 10, "normalize_embeddings": True},
        {"truncate_dim": 3, "normalize_embeddings": True, "convert_to_numpy": True, "device": "cpu"},
        {"truncate_dim": 99, "show_progress_bar": True},
    ],
)
def test_encode(embedder, options):
    ours, theirs, _ = embedder
    assert_same(ours.encode(TEXTS, **options), theirs.encode(TEXTS, **options))


def test_encode_takes_what_sentence_transformers_takes(embedder):
    ours, theirs, _ = embedder
    for inputs in "A fox", "", tuple(TEXTS), np.array(TEXTS[:3]), PAIRS:
        assert_same(ours.encode(inputs), theirs.encode(inputs))
    assert_same(ours.encode(iter(TEXTS)), ours.encode(sentences=TEXTS))
    assert_same(ours.encode_query(TEXTS), theirs.encode_query(TEXTS))
    assert_same(ours.encode_document(TEXTS), theirs.encode_document(TEXTS))
    assert ours.encode([]).shape == theirs.encode([]).shape
    with ThreadPoolExecutor(4) as pool:
        assert_same(np.stack(list(pool.map(ours.encode, TEXTS * 4))), theirs.encode(TEXTS * 4))


def test_predict_and_rank(reranker):
    ours, theirs, _ = reranker
    for inputs in PAIRS, PAIRS[0], list(map(list, PAIRS)), np.array(PAIRS):
        assert_same(ours.predict(inputs, batch_size=5), theirs.predict(inputs, batch_size=5))
    assert_same(ours.predict(PAIRS, prompt="Query: "), theirs.predict(PAIRS, prompt="Query: "))
    assert_same(ours.predict(PAIRS, activation_fn=np.tanh), theirs.predict(PAIRS, activation_fn=torch.nn.Tanh()))
    found, expected = (model.rank("fox", TEXTS[2:], top_k=4, return_documents=True) for model in (ours, theirs))
    assert found == [{**one, "score": pytest.approx(one["score"], abs=1e-4)} for one in expected]
    assert ours.labels == ["fit"] and ours.predict([]).shape == (0,)


def test_padding_is_skipped_in_every_matmul_over_tokens(embedder, reranker):
    for function in embedder[0].function("embedding"), reranker[0].function("reranking"):
        counts = [re.findall(r"\d+", program.graph.remarks[0]) for program in function.programs]
        assert counts and all(int(skipping) == int(layers) >= 6 for skipping, layers in counts)


def test_a_direct_call_takes_what_the_tokenizer_gives_and_zeroes_nothing(embedder, reranker, no_grad):
    for ours, theirs, _ in embedder, reranker:
        inputs = theirs.tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
        assert_close(ours.tokenize(TEXTS), dict(inputs))
        assert "token_type_ids" in inputs and not inputs["attention_mask"].all()
        assert_close(dict(ours(**inputs)), dict(theirs.transformers_model(**inputs)))
    # DistilBERT has no use for the token types that its tokenizer gives.
    assert_close(ours(inputs["input_ids"], inputs["attention_mask"]).logits, ours(**inputs).logits)


def test_the_file_holds_each_weight_once(embedder):
    _, theirs, path = embedder
    stored = sum(x.size for x in ContainerFile(path).read().tensors.values() if x.dtype == np.float32)
    assert stored <= sum(x.numel() for x in theirs.parameters()) + 16


def test_a_copy_keeps_its_methods_and_a_model_is_freed_at_once(embedder, tmp_path):
    expected = (model := anyshape.load(embedder[2])).encode(TEXTS)
    anyshape.save(model, tmp_path / "copy")
    assert_same(anyshape.load(tmp_path / "copy").encode(TEXTS), expected)
    assert_same(pickle.loads(pickle.dumps(model)).encode(TEXTS), expected)
    assert_same(pickle.loads(pickle.dumps(model.encode))(TEXTS), expected)
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_file_says_what_it_holds(embedder, reranker, tiny):
    model = embedder[0]
    assert [name for name in ("encode", "predict", "generate", "stream") if hasattr(model, name)] == ["encode"]
    with raises_saying(anyshape.Error, r"no `predict`, since it holds no cross-encoder\nit has encode"):
        model.predict(PAIRS)
    assert "methods: predict, rank" in str(reranker[0])
    said = tiny.command("inspect", embedder[2]).output
    assert "at most 24 tokens" in said and "'query', 'document', 'long'" in said and len(said.splitlines()) <= 24
    assert "no `stream`" in tiny.command("run", embedder[2], "--prompt", "Hello", status=1).output


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (TEXTS, {"precision": "int8"}, "does not support precision='int8'"),
        (TEXTS, {"output_value": "token_embeddings"}, "does not support output_value"),
        (TEXTS, {"convert_to_tensor": True}, "does not support convert_to_tensor=True"),
        (TEXTS, {"device": "cuda"}, "give the device to anyshape.load"),
        (TEXTS, {"normalise": True}, "has no option 'normalise'"),
        (TEXTS, {"prompt_name": "qery"}, "no prompt named 'qery'; the file has .*'query'"),
        (TEXTS, {"prompt_name": "query", "prompt": "a"}, "both a prompt and a prompt_name"),
        (TEXTS, {"batch_size": 0}, "batch_size must be a positive integer"),
        (TEXTS, {"truncate_dim": -1}, "truncate_dim must be a positive integer"),
        (["a", None], {}, r"inputs\[1\] must be a string, not None"),
        (["a\udc80"], {}, "lone surrogate at position 1"),
        (b"a", {}, "must be a string or a list"),
        (None, {}, "must be a string or a list"),
    ],
)
def test_encode_refuses(embedder, inputs, options, cause):
    with raises_saying(anyshape.ArgumentError, cause):
        embedder[0].encode(inputs, **options)


@pytest.mark.parametrize("inputs", ["a", ["a", "b", "c"], [("a", "b"), "cd"], [("a", 1)], None])
def test_predict_refuses_what_is_not_pairs(reranker, inputs):
    with raises_saying(anyshape.ArgumentError, "must be a (pair|string)"):
        reranker[0].predict(inputs)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tokenizer", "{}", "its tokenizer cannot be read"),
        ("tokenizer_settings", None, "lacks its tokenizer, or the tokenizer's settings"),
        ("tokenizer_settings", "[", "invalid JSON"),
        ("tokenizer_settings", {"max_length": 0}, "`max_length` of `tokenizer_settings` must be at least 1"),
        ("tokenizer_settings", {"pad_id": 2**40}, "fit 32 bits"),
        ("tokenizer_settings", {"input_names": ["input_ids", "__class__"]}, "needs a newer anyshape"),
        ("tokenizer_settings", {"input_names": []}, "gives no input_ids"),
        ("tokenizer_settings", {"chat_templates": {"default": 1}}, "must be text"),
        ("embedding", {"default_prompt_name": "other"}, "is not among its prompts"),
        ("embedding", {"truncate_dim": True}, "must be a whole number"),
        ("embedding", {"whitening": True}, "needs a newer anyshape: .* has the field 'whitening'"),
        ("function.embedding", None, "has no function"),
    ],
)
def test_a_bad_attachment_is_reported_when_it_is_used(embedder, tmp_path, name, change, cause):
    container = ContainerFile(embedder[2]).read()
    text = json.dumps(json.loads(container.attachments[name]) | change) if isinstance(change, dict) else change
    attachments = {key: own for key, own in {**container.attachments, name: text}.items() if own is not None}
    write_container(tmp_path / "bad", container._replace(attachments=attachments))
    model = anyshape.load(tmp_path / "bad")
    with raises_saying(anyshape.ArchiveError, cause):
        model.encode("a")


def test_a_missing_extra_is_named(embedder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with raises_saying(ImportError, r"needs the package tokenizers\n.*\[text\]"):
        anyshape.load(embedder[2]).encode("a")


def test_a_module_that_we_lack_leaves_the_bare_model(tiny, tmp_path):
    path, said = tiny.export(saved_pipeline(tiny, tmp_path, [modules.CNN(16, 4, [3]), modules.Pooling(4)]))
    assert re.search(r"warning: .* only the bare model: its pipeline has the module \S+CNN, which anyshape lacks", said)
    assert not hasattr(model := anyshape.load(path), "encode")
    assert model(**model.tokenize("A fox")).last_hidden_state.shape == (1, 4, 16)


@pytest.mark.slow
def test_a_pipeline_that_differs_from_the_original_is_not_written(tiny, tmp_path, monkeypatch):
    from anyshape.frontends.torch.interop.pooling import POOLING_MODES

    monkeypatch.setitem(POOLING_MODES, "mean", POOLING_MODES["max"])
    folder = saved_pipeline(tiny, tmp_path, [modules.Pooling(16)])
    said = tiny.command("export", folder, "-o", tmp_path / "file", status=1).output
    assert "encode() differs from sentence-transformers" in said and not (tmp_path / "file").exists()


@pytest.mark.slow
@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    ("kind", "side", "config"),
    [
        (transformers.LlamaModel, "left", {}),
        (transformers.Qwen3ForCausalLM, "right", {"num_key_value_heads": 1, "head_dim": 8}),
        (transformers.T5EncoderModel, "right", {"d_kv": 8, "d_ff": 16}),
        (transformers.RobertaForMaskedLM, "right", {}),
        (transformers.ModernBertModel, "right", {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8}),
    ],
)
def test_other_models_and_padding_on_the_left(tiny, tmp_path, kind, side, config, include_prompt):
    after, tokenizer = [modules.Pooling(16, MODES, include_prompt)], tiny.tokenizer("bytes", padding_side=side)
    folder = saved_pipeline(tiny, tmp_path, after, kind, tokenizer, config)
    ours, theirs = anyshape.load(tiny.export(folder)[0]), SentenceTransformer(str(folder))
    for options in {"prompt": "Query:"}, {"prompt": "a", "batch_size": 1}:
        assert_same(ours.encode(TEXTS, **options), theirs.encode(TEXTS, **options))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_embedder_with_a_chat_template(tiny, tmp_path, side):
    template = tiny.template.replace("{% endfor %}", "{% endfor %}{{ task }}")
    tokenizer = tiny.tokenizer("bytes", chat_template=template, padding_side=side)
    after = [modules.Pooling(16, ["lasttoken", "mean"], include_prompt=False)]
    folder = saved_pipeline(tiny, tmp_path, after, transformers.LlamaModel, tokenizer, prompts={"query": "a"})
    ours, theirs = anyshape.load(tiny.export(folder)[0]), SentenceTransformer(str(folder))
    assert "message" in theirs.modalities
    assert_same(ours.encode(TEXTS), theirs.encode(TEXTS))
    assert_same(ours.encode_query(TEXTS), theirs.encode_query(TEXTS))


@pytest.mark.slow
def test_a_reranker_that_reads_a_language_models_logits(tiny, tmp_path):
    (tokenizer := tiny.tokenizer("bytes", chat_template=tiny.template)).add_tokens(["yes", "no"])
    tiny.save(tmp_path / "base", transformers.LlamaForCausalLM, tokenizer)
    original = CrossEncoder(str(tmp_path / "base"), max_length=60, prompts={"task": "Fit?"}, default_prompt_name="task")
    original[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    original.save(str(tmp_path / "model"))
    ours, theirs = anyshape.load(tiny.export(tmp_path / "model")[0]), CrossEncoder(str(tmp_path / "model"))
    assert_same(ours.predict(PAIRS), theirs.predict(PAIRS))


@pytest.mark.slow
def test_layers_that_are_weighted_and_a_transformer_in_a_subfolder(tiny, tmp_path):
    after = [modules.WeightedLayerPooling(16, 2, 1, torch.nn.Parameter(torch.rand(2))), modules.Pooling(16, "cls")]
    folder = saved_pipeline(tiny, tmp_path, after, config={"num_hidden_layers": 2, "output_hidden_states": True})
    (inner := folder / "0_Transformer").mkdir()
    for path in [x for x in folder.glob("*.*") if x.stem not in ("modules", "config_sentence_transformers")]:
        path.rename(inner / path.name)
    entries = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([{**entries[0], "path": inner.name}, *entries[1:]]))
    assert_same(anyshape.load(tiny.export(folder)[0]).encode(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.slow
def test_a_cross_encoder_with_several_labels_and_its_own_activation(tiny, tmp_path):
    labels = dict(enumerate(["no", "maybe", "yes"]))
    tiny.save(tmp_path / "base", transformers.BertForSequenceClassification, tiny.tokenizer("words"), id2label=labels)
    options = {"max_length": 15, "prompts": PROMPTS, "default_prompt_name": "query"}
    CrossEncoder(str(tmp_path / "base"), activation_fn=torch.nn.Softplus(), **options).save(str(tmp_path / "model"))
    ours, theirs = anyshape.load(tiny.export(tmp_path / "model")[0]), CrossEncoder(str(tmp_path / "model"))
    for inputs in PAIRS, PAIRS[0]:
        for softmax in False, True:
            assert_same(ours.predict(inputs, apply_softmax=softmax), theirs.predict(inputs, apply_softmax=softmax))
    assert ours.labels == list(labels.values())
    with raises_saying(anyshape.ArgumentError, "needs a model with one label"):
        ours.rank("a", TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "most"), [("bfloat16", 5e-2), ("float16", 5e-3)])
def test_half_precision_reports_its_error(tiny, tmp_path, dtype, most):
    folder = saved_pipeline(tiny, tmp_path, [modules.Pooling(16), modules.Dense(16, 8)])
    path, said = tiny.export(folder, "--dtype", dtype)
    assert 1e-4 < float(re.search(r"against the float32 model, on real text: (\S+)", said)[1]) < most
    model = anyshape.load(path)
    assert model(**model.tokenize("a")).last_hidden_state.dtype.name == dtype
    assert 1e-5 < relative_error(model.encode(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS)) < most
    said = tiny.command("bench", folder, "--dtype", dtype, "--shape", "1x4", "--rounds", "1").output
    assert 1e-4 < float(re.search(r"against the float32 model, on real text: (\S+)", said)[1]) < most


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_pretrained_models(tiny, tmp_path, name):
    tiny.command("export", name, "-o", tmp_path / "file")
    texts, ours = [*TEXTS, "A long story. " * 400], anyshape.load(tmp_path / "file")
    if name.startswith("cross-encoder"):
        pairs = [(first, second) for first in texts[::4] for second in texts]
        assert_same(ours.predict(pairs), CrossEncoder(name).predict(pairs))
    else:
        assert_same(ours.encode(texts), SentenceTransformer(name).encode(texts))
