"""The examples of the README and of each page in docs/ run.

A page's Python blocks run in order, as one script. Those that load a pretrained model run only in the sweep. Its
commands run as they are written, on a small model in a folder that has MiniLM's name. Those for another pretrained
model run on that model, in the sweep.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import anyshape
from anyshape.cli.main import app

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```", re.MULTILINE)
PRETRAINED = re.compile(r"from_pretrained\(|SentenceTransformer\(|load\(\"(minilm|reranker|smol)\.anyshape")
NOT_MINILM = re.compile(r"\b(reranker|smol)\.anyshape")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXTS = {name: page.read_text(encoding="utf-8") for name, page in PAGES.items()}
# The commands that take too long to run twice, and the tests that run them.
RUN_ELSEWHERE = {
    "anyshape demo": "cli/test_cli.py",
    "pip install": "saved/test_install.py",
    "python examples/embed.py": "saved/test_install.py",
    "python examples/embed_with_ray.py": "training/test_scale_out.py",
    "python examples/train_distributed.py": "training/test_scale_out.py",
    "cd tests && python -m fuzz": "fuzz/test_fuzzer.py",
}


def script_of(text, is_pretrained=False):
    """Blank lines stand in for the prose, so that a traceback has the page's own line numbers."""
    script = ""
    for block in BLOCK.finditer(text):
        if block[1] == "python" and bool(PRETRAINED.search(block[2])) == is_pretrained:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def blocks_of(page, language):
    return [block[2] for block in BLOCK.finditer(TEXTS[page]) if block[1] == language]


def run_command(line):
    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code == 0, (line, result.output)


SCRIPTS = [
    pytest.param(script, id=page, marks=[pytest.mark.slow] * is_pretrained)
    for page, text in TEXTS.items()
    for is_pretrained in (False, True)
    if (script := script_of(text, is_pretrained))
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_code_of_a_page_runs(script, request, tmp_path, monkeypatch):
    """In this process, which has imported PyTorch and can simulate a GPU, unless the page defines operators."""
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "page.py").write_text(script, encoding="utf-8")
    for file in set(re.findall(r'load\("(\w+\.anyshape)"', script)) if PRETRAINED.search(script) else ():
        exports = re.findall(rf"^anyshape export .* -o {file}\b.*", "".join(TEXTS.values()), re.MULTILINE)
        for line in exports[:1]:
            run_command(line)
    if "cuda" in script:
        request.getfixturevalue("gpu")
    if "anyshape.define(" in script:
        subprocess.run([sys.executable, path], check=True)
    else:
        runpy.run_path(str(path))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = transformers.BertConfig(
        vocab_size=128, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer().save_pretrained(folder)
    return folder


def commands_of(page, is_pretrained):
    lines = "".join(blocks_of(page, "sh")).splitlines()
    return [line for line in lines if bool(NOT_MINILM.search(line)) == is_pretrained]


COMMANDS = [
    pytest.param(commands, id=page, marks=[pytest.mark.slow] * is_pretrained)
    for page in PAGES
    for is_pretrained in (False, True)
    if (commands := commands_of(page, is_pretrained))
]


@pytest.mark.parametrize("commands", COMMANDS)
def test_the_commands_of_a_page_run(commands, small_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(MINILM).parent.mkdir()
    Path(MINILM).symlink_to(small_model)
    for line in commands:
        program, *words = shlex.split(line, comments=True)
        if tests := [test for start, test in RUN_ELSEWHERE.items() if f"{line} ".startswith(f"{start} ")]:
            assert (ROOT / "tests" / tests[0]).is_file()
        elif program == "make":  # These run the tests themselves, or the benchmarks.
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
        elif program == "python":
            subprocess.run([sys.executable, *words], check=True)
        else:
            assert program == "anyshape", f"no test runs `{line}`"
            run_command(line)


def test_the_error_is_quoted_as_it_is_raised(tmp_path):
    (quoted,) = blocks_of("troubleshooting.md", "text")
    path = tmp_path / "model.py"
    path.write_text(f"\n\ndef add(tokens):\n{quoted.splitlines()[1]}\n", encoding="utf-8")
    scope = {"positions": torch.ones(1, 512)}
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), scope)
    with pytest.raises(anyshape.ShapeError) as caught:
        anyshape.compile(scope["add"])(torch.ones(2, 513))
    assert f"ShapeError: {caught.value}\n".replace(str(path), path.name) == quoted


def test_no_block_is_left_out():
    """archive/test_compatibility.py loads the document of format.md. The blocks with no language are not code."""
    kinds = {(page, block[1]) for page, text in TEXTS.items() for block in BLOCK.finditer(text)}
    others = {(page, language) for page, language in kinds if language not in ("python", "sh")}
    assert others <= {("format.md", "json"), ("troubleshooting.md", "text"), ("format.md", ""), ("architecture.md", "")}


def test_a_script_keeps_the_line_numbers_of_its_page():
    blocks = ["python\nfirst", "text\nsecond", "python\nfrom_pretrained()", "sh\nls", "python\nlast"]
    script = script_of("".join(f"```{block}\n```\n" for block in blocks))
    assert {number: line for number, line in enumerate(script.splitlines(), 1) if line} == {2: "first", 14: "last"}
    assert "tensors.md" in [script.id for script in SCRIPTS]


def test_the_reference_has_every_public_name():
    named = set(re.findall(r"`(\w+)", TEXTS["api.md"]))
    named |= {f"{name}_" for name in named} | {"sizes"}  # The forms in place, and a slot that is internal.
    errors = [name for name in vars(anyshape.errors) if name.endswith("Error")]
    methods = [name for name in dir(anyshape.Tensor) if not name.startswith("_")]
    assert {*dir(anyshape), *errors, *methods} - named == set()


def test_every_link_between_pages_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    for page in PAGES.values():
        for name, anchor in re.findall(r"\]\(([\w./-]+\.md|)#?([\w-]*)\)", TEXTS[page.name]):
            assert anchor in anchors(page.parent / (name or page.name)), (page.name, name, anchor)
