"""MiniLM, saved after one call, runs where only a built wheel and its core dependencies are installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support import relative_error

import anyshape
from anyshape.cli.export import run_export
from anyshape.shapes.conditions import holds

ROOT, NAME = Path(__file__).parents[2], "sentence-transformers/all-MiniLM-L6-v2"
CALLER = """
import importlib.util, sys, numpy as np, anyshape
assert anyshape.__file__.startswith(sys.prefix), anyshape.__file__
assert not any(map(importlib.util.find_spec, ["torch", "transformers"]))
loaded, results = anyshape.load("minilm.anyshape"), []
for ids, mask in np.load("inputs.npz").values():
    result = loaded(ids.astype(np.int32), attention_mask=mask.astype(bool), token_type_ids=np.zeros_like(ids))
    assert list(result) == ["last_hidden_state", "pooler_output"] and result.attentions is None
    assert result.last_hidden_state is result["last_hidden_state"] is result[0]
    results.append(result.last_hidden_state)
np.savez("outputs.npz", *results)
"""


def run(*command, folder, status=0):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", "env", folder=folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "env/bin/python"
    pins = re.sub(r"\[.*?]", "", (ROOT / "requirements-dev.txt").read_text())  # A constraint cannot have extras.
    (folder / "pins.txt").write_text(pins)
    run(*pip, "install", "--no-compile", "--constraint", "pins.txt", requirement, folder=folder)


def copy_of_the_source(folder):
    shutil.copytree(ROOT / "src", folder / "source/src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder / "source")
    return folder / "source"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    fast, ids = anyshape.compile(model), torch.randint(1000, (2, 9))
    fast(input_ids=ids, attention_mask=torch.ones_like(ids), token_type_ids=torch.zeros_like(ids))
    anyshape.save(fast, path := tmp_path_factory.mktemp("install") / "minilm.anyshape")
    return path


@pytest.fixture(scope="module")
def folder(file):
    source = copy_of_the_source(folder := file.parent)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, folder=folder)
    shutil.rmtree(source)
    install(folder, *folder.glob("*.whl"))
    return folder


SWEEP = [*((1, length) for length in range(1, 513)), *((batch, 31 + batch) for batch in range(2, 17)), (16, 512)]


@pytest.mark.parametrize("shapes", [[(1, 1), (16, 1), (1, 512), (16, 33)], pytest.param(SWEEP, marks=pytest.mark.slow)])
def test_the_wheel_runs_minilm_without_pytorch(model, folder, shapes):
    inputs = []
    for batch, length in shapes:
        mask = torch.arange(length) < torch.tensor([length, *torch.randint(1, length + 1, [batch - 1])])[:, None]
        inputs.append(torch.stack([torch.randint(30522, (batch, length)), mask]))
    np.savez(folder / "inputs.npz", *inputs)
    run(folder / "env/bin/python", "-c", CALLER, folder=folder)
    for (ids, mask), result in zip(inputs, np.load(folder / "outputs.npz").values(), strict=True):
        assert relative_error(result, model(ids, mask).last_hidden_state) < 1e-5, ids.shape


def test_the_wheel_has_the_command(folder):
    assert "input_ids.shape[1] <= 512" in run("env/bin/anyshape", "inspect", "minilm.anyshape", folder=folder)
    said = run("env/bin/anyshape", "export", NAME, "-o", "file", folder=folder, status=1)
    assert said.startswith("error: this command needs torch and transformers")


def test_the_conditions_of_the_file_admit_every_shape_up_to_16_by_512(file):
    loaded = anyshape.load(file)
    (program,), (trace,) = loaded.programs, loaded._variants
    for batch, length in np.ndindex(16, 513):
        sizes = dict(zip(program.graph.symbols, [batch + 1, length + 1] * 3, strict=True))
        assert all(holds(check.condition, sizes) for check in trace.entry.checks) == (length < 512)


@pytest.mark.slow
def test_the_example_embeds_as_sentence_transformers_does_with_the_latest_tokenizers(folder):
    """transformers holds this environment's `tokenizers` back, and nothing does that where a file is served."""
    sentences = ["How do I reset my password?", "", "Il pleut à Köln. 你好", "Rain is likely. " * 200]
    run_export(NAME, folder / "whole.anyshape")
    example = "env/bin/python", ROOT / "examples/embed.py", "whole.anyshape", *sentences
    assert "needs the package tokenizers\n" in run(*example, folder=folder, status=1)
    (wheel,) = folder.glob("*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "env/bin/python",
        "install",
        "--no-compile",
        f"{wheel}[text]",
        folder=folder,
    )
    embeddings, said = SentenceTransformer(NAME).encode(sentences), run(*example, folder=folder)
    assert list(map(float, re.findall(r"-?\d\.\d+", said))) == pytest.approx(embeddings @ embeddings[0], abs=1e-4)


@pytest.mark.slow
def test_an_install_from_a_git_url(file, tmp_path):
    source = copy_of_the_source(tmp_path)
    for words in ["init"], ["add", "."], ["-c", "user.name=Test", "-c", "user.email=", "commit", "-m", "Source"]:
        run("git", *words, folder=source)
    install(tmp_path, f"git+{source.as_uri()}")
    np.savez(tmp_path / "in.npz", input_ids=[[101, 102]], attention_mask=[[1, 1]], token_type_ids=[[0, 0]])
    assert "float32[1, 2, 384]" in run("env/bin/anyshape", "run", file, "in.npz", "-o", "out.npz", folder=tmp_path)
