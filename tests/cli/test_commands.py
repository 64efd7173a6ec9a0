"""`anyshape export`, `inspect`, `run` and `cache`."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from support import assert_close, relative_error
from typer.testing import CliRunner

import anyshape
from anyshape.cli.main import app

pytestmark = pytest.mark.usefixtures("no_grad")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def command(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=64, **SMALL)
    (model := transformers.BertForSequenceClassification(config).eval()).save_pretrained(folder)
    sets = "--inputs", "input_ids,attention_mask", "--inputs", "input_ids"
    return model, folder, command("export", folder, "-o", folder / "model.anyshape", *sets)


@pytest.mark.parametrize(("source", "target"), [("npz", "safetensors"), ("safetensors", "npz")])
def test_an_exported_classifier_runs_on_files(classifier, tmp_path, source, target):
    model, folder, said = classifier
    assert said.count(": error ") == 12 and "warning" not in said and "input_ids.shape[1] <= 64" in said
    ids = torch.randint(50, (3, 11))
    inputs, output = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
    if source == "npz":
        np.savez(inputs, ids.int().numpy(), attention_mask=(mask := ids > 9).numpy())
    else:
        safetensors.torch.save_file({"input_ids": ids}, inputs)
        mask = None
    assert command("run", folder / "model.anyshape", inputs, "-o", output) == "logits: float32[3, 2]\n"
    read = np.load if target == "npz" else safetensors.numpy.load_file
    assert_close(dict(read(output)), dict(model(ids, mask)))


def test_inspect(classifier):
    folder = classifier[1]
    said = command("inspect", folder / "model.anyshape", "--graph")
    tensors = safetensors.numpy.load_file(folder / "model.anyshape")
    assert f"{len(tensors)} tensors, {sum(x.size for x in tensors.values()):,} elements" in said
    assert "forward(input_ids=int64[?, ?])" in said and "attention 2" in said and "= matmul(" in said


def test_export_in_integers_reports_its_error_and_writes_integers(classifier, tmp_path):
    said = command("export", classifier[1], "-o", path := tmp_path / "file", "--precision", "int8")
    assert "error against the float32 model" in said
    assert b'"I8"' in path.read_bytes()


def test_export_of_an_image_model(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)).eval()
    model.save_pretrained(tmp_path)
    assert "warning" not in command("export", tmp_path, "-o", tmp_path / "file")
    images = torch.randn(4, 3, 8, 8)
    assert_close(anyshape.load(tmp_path / "file")(pixel_values=images)[0], model(images)[0])


@pytest.mark.slow
def test_export_of_a_decoder_without_a_tokenizer(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    model.save_pretrained(tmp_path)
    said = command("export", tmp_path, "-o", tmp_path / "file")
    assert "warning" not in said and "note: the model has no tokenizer" in said
    loaded, ids = anyshape.load(tmp_path / "file"), torch.randint(50, (4, 6))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_close(loaded(**inputs)[0], model(**inputs)[0])
    assert_close(loaded.generate(**inputs, max_new_tokens=4), model.generate(**inputs, max_new_tokens=4))
    assert not hasattr(loaded, "stream")
    with pytest.raises(anyshape.ArgumentError, match="needs a tokenizer"):
        loaded.generate(ids, stop_strings="a")


@pytest.mark.slow
def test_export_of_an_encoder_and_decoder(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    assert "warning" not in command("export", tmp_path, "-o", tmp_path / "file")
    ids = torch.randint(50, (4, 6))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids[:, :2]}
    assert_close(anyshape.load(tmp_path / "file")(**inputs).logits, model(**inputs).logits)


def test_an_export_that_differs_from_eager_leaves_the_earlier_file(classifier, tmp_path):
    (path := tmp_path / "file").write_bytes(earlier := (classifier[1] / "model.anyshape").read_bytes())
    said = command("export", classifier[1], "-o", path, "--no-head", "--tolerance", "0", status=1)
    assert "last_hidden_state differs from eager by" in said
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [earlier]


def test_run_takes_numbers_and_names_the_parts_of_a_result(saved, tmp_path):
    path = saved(lambda x, k: (x * k, {"rows": x.shape[0]}), (torch.ones(2).bfloat16(), 3))
    safetensors.torch.save_file(
        {"x": (x := torch.randn(4).bfloat16()), "k": torch.tensor(5)}, tmp_path / "in.safetensors"
    )
    command("run", path, tmp_path / "in.safetensors", "-o", tmp_path / "out.safetensors")
    results = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert_close(dict(sorted(results.items())), {"output.0": x * 5, "output.1.rows": torch.tensor(4)})
    assert "bfloat16, which .npz" in command(
        "run", path, tmp_path / "in.safetensors", "-o", tmp_path / "o.npz", status=1
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("export . -o out", "cannot load the model '.'"),
        ("export MODEL -o absent/out", "its folder does not exist"),
        ("export MODEL -o out --inputs pixels", "cannot make up the input 'pixels'"),
        ("export MODEL -o out --inputs attention_mask", "the model does not run on attention_mask"),
        ("inspect absent", "No such file or directory: 'absent'"),
        ("inspect MODEL/model.safetensors", "a plain safetensors checkpoint"),
        ("run good.npz good.npz -o out.npz", "a zip archive"),
        ("run FILE absent.npz -o out.npz", "No such file"),
        ("run FILE text.npz -o out.npz", "cannot read text.npz: it is not what numpy.savez writes"),
        ("run FILE text.safetensors -o out.npz", "cannot read text.safetensors"),
        ("run FILE objects.npz -o out.npz", "cannot read objects.npz"),
        ("run FILE good.npz -o out.txt", "must end in .npz or .safetensors"),
        ("run FILE good.npz -o good.npz", "would destroy"),
        ("run FILE misspelt.npz -o out.npz", "did you mean 'input_ids'"),
        ("run FILE long.npz -o out.npz", "input_ids.shape[1] <= 64"),
    ],
)
def test_a_mistake_gets_its_cause_and_no_file(classifier, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    for name, arrays in {"good": [[1]], "long": [[1] * 65], "objects": [None]}.items():
        np.savez(name, input_ids=arrays)
    np.savez("misspelt", input_id=[[1]])
    for name in "text.npz", "text.safetensors":
        (tmp_path / name).write_text("input_ids")
    before = set(tmp_path.iterdir())
    words = [
        word.replace("FILE", "MODEL/model.anyshape").replace("MODEL", str(classifier[1])) for word in words.split()
    ]
    assert cause in command(*words, status=1).partition("error: ")[2]
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("name", ["export", "inspect", "run", "cache"])
def test_help_and_wrong_usage(name):
    assert "Usage" in command(name, "--help") and "No such option" in command(name, "--nonsense", status=2)


def test_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "7")
    anyshape.compile(lambda x: x + 1)(np.ones(2))
    assert (count := len(list(tmp_path.glob("code/*/*"))))
    assert f"folder   {tmp_path / 'code'}\nentries  {count}\nsize     0.0 MB of at most 7 MB" in command("cache")
    assert "entries  0" in command("cache", "--clear") and not list(tmp_path.glob("code/*/*"))


def test_no_command_replaces_what_it_reads_or_a_file_of_another_kind(classifier, tmp_path):
    folder, inputs = classifier[1], tmp_path / "in.npz"
    program, checkpoint = folder / "model.anyshape", folder / "model.safetensors"
    np.savez(inputs, input_ids=[[1, 2]])
    (link := tmp_path / "link.anyshape").symlink_to(checkpoint)
    (twin := tmp_path / "twin.npz").hardlink_to(inputs)
    (page := tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    torch.save({}, weights := tmp_path / "weights.npz")
    before = {path: path.read_bytes() for path in (*folder.iterdir(), *tmp_path.iterdir())}
    for *words, output, cause in [
        ("export", folder, checkpoint, "would destroy what this command reads"),
        ("export", folder, link, "would destroy what this command reads"),
        ("export", folder, folder / "pytorch_model.bin", "a part of the model"),
        ("export", folder, page, "not a saved program"),
        ("explain", folder, folder / "config.json", "would destroy what this command reads"),
        ("explain", folder, page, "not a report"),
        ("explain", folder, program, "is a saved program"),
        ("run", program, inputs, twin, "would destroy what this command reads"),
        ("run", program, inputs, checkpoint, "not a file of arrays"),
        ("run", program, inputs, weights, "not a file of arrays"),
    ]:
        assert cause in command(*words, "-o", output, status=1)
    loaded = anyshape.load(program)
    for path in checkpoint, link, weights:
        for write in lambda path: anyshape.save(loaded, path), anyshape.compile(abs).explain().to_html:
            with pytest.raises(FileExistsError, match="would destroy"):
                write(path)
    assert before == {path: path.read_bytes() for path in (*folder.iterdir(), *tmp_path.iterdir())}


def test_a_path_may_start_with_a_tilde_and_a_command_replaces_its_own_output(classifier, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "own").symlink_to(classifier[1])
    np.savez(tmp_path / "in.npz", input_ids=[[1, 2]])
    anyshape.compile(abs).explain().to_html("~/page.html")
    assert "holds no config.json" in command("explain", "~", "-o", "~/page.html", status=1)  # The page would do.
    for _ in range(2):
        anyshape.save(anyshape.load("~/own/model.anyshape"), "~/copy")
        for name in "out.npz", "out.safetensors":
            command("run", "~/copy", "~/in.npz", f"--output=~/{name}")
    assert "verified" in command("inspect", "~/copy")
    assert np.load(tmp_path / "out.npz")["logits"].shape == (1, 2)


def test_help_and_a_mistyped_folder(tmp_path):
    for words in [], ["demo"], ["bench"], ["explain"], ["export"], ["inspect"], ["run"], ["cache"]:
        assert "Usage" in command(*words, "-h")
    for words in ["demo", "--model"], ["bench"], ["explain"], ["export", "-o", tmp_path / "file"]:
        assert "does not exist" in command(*words, tmp_path / "mistyped", status=1)
        assert "holds no config.json" in command(*words, tmp_path, status=1)


def test_the_calls_of_a_file_fit_a_screen_unless_all_are_asked_for(saved):
    def step(x, cache):
        return [torch.cat([x, past]) for past in cache] if x.shape[0] <= 77 else None

    path = saved(step, *((torch.ones(2, 3), [torch.ones(4, 3) for _ in range(count)]) for count in (60, 1, 2, 3, 4)))
    with pytest.raises(anyshape.ArgumentError) as caught:
        (loaded := anyshape.load(path))(np.ones((2, 3), np.float32), [])
    for text in str(loaded), "\n".join(caught.value.because), command("inspect", path):
        assert sum(len(line) // 110 + 1 for line in text.splitlines()) <= 30
        assert "x.shape[0] <= 77" in text and "and 2 more calls" in text and "inspect --calls" in text
    whole = command("inspect", path, "--calls")
    assert whole.count("step(") == 5 and "cache[59].shape[1]" in whole and " ... " not in whole


@pytest.mark.slow
def test_a_narrow_export_is_held_to_its_tolerance_on_made_up_inputs(classifier, tmp_path):
    words = "export", classifier[1], "-o", tmp_path / "file", "--no-head", "--dtype", "bfloat16"
    assert "last_hidden_state differs from eager by" in command(*words, "--tolerance", "1e-4", status=1)
    assert "against the float32 model, on made-up inputs" in command(*words)
    ids = torch.randint(50, (2, 5))
    result = anyshape.load(tmp_path / "file")(ids, torch.ones_like(ids), torch.zeros_like(ids)).last_hidden_state
    assert result.dtype is torch.bfloat16 and relative_error(result, classifier[0].bert(ids)[0]) < 2e-2
