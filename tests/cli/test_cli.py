import copy
import re
from importlib import metadata

import pytest
import transformers
from typer.testing import CliRunner

import anyshape
from anyshape.cli.main import app


def test_the_demo_reports_one_accurate_program():
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.output
    assert re.search(r"Compile time: +[\d.]+ s", result.output)
    assert re.search(r"Programs: +1, for 6 shapes", result.output)
    assert re.search(r"Against eager: +[\d.]+ ms instead of [\d.]+ ms", result.output)
    assert float(re.search(r"Largest error: +(\S+),", result.output)[1]) < 1e-4
    assert re.search(r"Most alike: .*password.* and .*password", result.output)


def test_the_version_is_that_of_the_package():
    assert CliRunner().invoke(app, ["--version"]).output == f"anyshape {metadata.version('anyshape')}\n"


def test_the_demo_names_a_model_that_it_cannot_load(tmp_path):
    result = CliRunner().invoke(app, ["demo", "--model", str(tmp_path)])
    assert result.exit_code == 1
    assert f"error: cannot load the model {str(tmp_path)!r}" in result.output


TINY = {
    "encoder": lambda: transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=32
    ),
    "decoder": lambda: transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2),
    "images": lambda: transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32),
}


@pytest.mark.parametrize("kind", TINY)
def test_explain_reports_on_a_folder(kind, tmp_path):
    transformers.AutoModel.from_config(TINY[kind]()).save_pretrained(tmp_path / "my model")
    page = tmp_path / "report.html"
    shapes = ["--shape", "2x9", "--shape", "3x200"]
    result = CliRunner().invoke(app, ["explain", str(tmp_path / "my model"), "-o", str(page), *shapes])
    assert result.exit_code == 0, result.output
    assert "1 program, 4 native calls, 0 uncompiled calls" in result.stdout
    assert "mean time over 2 calls" in page.read_text()


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("encoder", ["input_ids [2, 9]", "input_ids [2, 32]"]),
        ("decoder", ["input_ids [2, 9]", "input_ids [2, 200]", "generate 3 after 32"]),
        ("images", ["pixel_values [2, 3, 32, 32]"]),
    ],
)
def test_bench_times_and_checks_a_folder(kind, calls, tmp_path):
    loader = transformers.AutoModelForCausalLM if kind == "decoder" else transformers.AutoModel
    loader.from_config(TINY[kind]()).save_pretrained(tmp_path)
    options = ["--shape", "2x9", "--shape", "2x200", "--tokens", "3", "--rounds", "1"]
    result = CliRunner().invoke(app, ["bench", str(tmp_path), *options])
    assert result.exit_code == 0, result.output
    rows = [re.split(r" *│ *", line)[1:-1] for line in result.stdout.splitlines() if line.startswith("│")]
    assert [row[0] for row in rows] == calls and all(float(row[-1]) < 1e-5 for row in rows)
    assert "and 0 uncompiled calls" in result.stdout


@pytest.mark.parametrize("command", ["bench", "export"])
def test_a_command_fails_for_a_model_that_runs_in_python(command, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.models.bert.modeling_bert.BertPooler.forward", lambda _, x: print() or x[:, 0])
    transformers.AutoModel.from_config(TINY["encoder"]()).save_pretrained(tmp_path)
    options = ["--shape", "1x4", "--rounds", "1"] if command == "bench" else ["-o", str(tmp_path / "file")]
    with pytest.warns(RuntimeWarning, match="uncompiled"):
        result = CliRunner().invoke(app, [command, str(tmp_path), *options])
    assert result.exit_code == 1 and "of the model's calls ran in Python" in result.output and "print" in result.output
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("culprit", ["input_ids [1, 4]", "generate 2 after 32"])
def test_bench_fails_for_a_wrong_result(culprit, tmp_path, monkeypatch):
    def compile_wrongly(model):
        def spoil(module, args, named, result):
            if bool(named.get("use_cache")) == culprit.startswith("generate"):
                result.logits.neg_()

        (wrong := copy.deepcopy(model)).register_forward_hook(spoil, with_kwargs=True)
        return wrong

    monkeypatch.setattr("anyshape.cli.bench.compile", compile_wrongly)
    monkeypatch.setattr("anyshape.cli.bench.compiled_function_of", lambda *_: anyshape.compile(abs))
    transformers.AutoModelForCausalLM.from_config(TINY["decoder"]()).save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["bench", str(tmp_path), "--shape", "1x4", "--tokens", "2", "--rounds", "1"])
    assert result.exit_code == 1 and f"error: at {culprit}, it differs from eager" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "cannot load the model"),
        (["--shape", "0x4"], "'0x4' is not a batch size"),
        (["-o", "no/such/page.html"], "its folder does not exist"),
    ],
)
def test_explain_names_a_mistake(options, message, tmp_path):
    result = CliRunner().invoke(app, ["explain", str(tmp_path), *options])
    assert isinstance(result.exception, SystemExit) and result.exit_code != 0
    assert message in result.output
