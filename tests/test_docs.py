"""The Python blocks of the README and of each page in docs/ run, in order, as one script a page.

A block is left out if it loads a pretrained model, or if its fence says `python fragment`.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(text):
    """Blank lines stand in for the prose, so that a traceback has the page's own line numbers."""
    script = ""
    for block in BLOCK.finditer(text):
        if "from_pretrained" not in block[1]:
            script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = {page.name: script for page in PAGES if (script := script_of(page.read_text(encoding="utf-8")))}


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_code_of_a_page_runs(page, tmp_path):
    path = tmp_path / f"{page}.py"
    path.write_text(SCRIPTS[page], encoding="utf-8")
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_only_fragments_and_pretrained_models_are_left_out():
    blocks = ["python\nfirst", "python fragment\nsecond", "python\nfrom_pretrained()", "sh\nls", "python\nlast"]
    script = script_of("".join(f"```{block}\n```\n" for block in blocks))
    assert {number: line for number, line in enumerate(script.splitlines(), 1) if line} == {2: "first", 14: "last"}
    assert "tensors.md" in SCRIPTS
