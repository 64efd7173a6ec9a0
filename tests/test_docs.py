"""The Python blocks of the README and of each page in docs/ run, in order, as one script a page.

A block that loads a pretrained model runs only in the sweep. One whose fence says `python fragment` is left out.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import anyshape

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(text, is_pretrained=False):
    """Blank lines stand in for the prose, so that a traceback has the page's own line numbers."""
    script = ""
    for block in BLOCK.finditer(text):
        if ("from_pretrained" in block[1]) == is_pretrained:
            script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = [
    pytest.param(script, id=page.name, marks=[pytest.mark.slow] * is_pretrained)
    for page in PAGES
    for is_pretrained in (False, True)
    if (script := script_of(page.read_text(encoding="utf-8"), is_pretrained))
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_code_of_a_page_runs(script, tmp_path):
    path = tmp_path / "page.py"
    path.write_text(script, encoding="utf-8")
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_only_fragments_and_pretrained_models_are_left_out():
    blocks = ["python\nfirst", "python fragment\nsecond", "python\nfrom_pretrained()", "sh\nls", "python\nlast"]
    script = script_of("".join(f"```{block}\n```\n" for block in blocks))
    assert {number: line for number, line in enumerate(script.splitlines(), 1) if line} == {2: "first", 14: "last"}
    assert "tensors.md" in [script.id for script in SCRIPTS]


def test_the_reference_has_every_public_name():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert set(dir(anyshape)) - named == set()


def test_every_link_between_pages_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]+\.md|)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            assert anchor in anchors(page.parent / (name or page.name)), (page.name, name, anchor)
