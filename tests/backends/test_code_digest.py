"""Cached machine code must not outlive the compiler that made it."""

import shutil
from pathlib import Path

import pytest

import anyshape
from anyshape import settings
from anyshape.backends.llvm import cache


@pytest.mark.parametrize("edited", ["backends/cpu/tiles.py", "schedule/__init__.py", "__init__.py"])
def test_an_edit_anywhere_in_the_package_changes_the_digest(edited, tmp_path, monkeypatch):
    package = Path(anyshape.__file__).parent
    copy = shutil.copytree(package, tmp_path / "anyshape", ignore=shutil.ignore_patterns("__pycache__"))
    for module in cache, settings:
        monkeypatch.setattr(module, "__file__", str(copy / Path(module.__file__).relative_to(package)))
    before = cache._digest_of_our_code()
    (copy / edited).write_text("# Edited.\n")
    assert cache._digest_of_our_code() not in (before, None)
