"""The table of patches: each row finds its target, a missing one is reported, and a trace undoes its own."""

import sys
from contextlib import nullcontext
from importlib import import_module

import numpy as np
import pytest
import torch

import anyshape
from anyshape.system import patching
from anyshape.system.patching import Patches, Rebind


@pytest.fixture
def rows():
    import_module("anyshape.frontends.torch.patches.__main__")
    return [row for row in patching.PATCHES if row.is_for_installed_release]


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Makes a package `toy` 1.2, whose module `toy.inner` is not imported yet. Its rows go in a table of their own."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").write_text("__version__ = '1.2'")
    (tmp_path / "toy/inner.py").write_text("number = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "PATCHES", [])
    yield
    for name in "toy", "toy.inner":
        sys.modules.pop(name, None)


def test_every_row_finds_its_target(rows):
    assert {row.library for row in rows} == {"builtins", "math", "numpy", "torch", "transformers"}
    assert len({row.target for row in rows}) == len(rows)
    for row in rows:
        assert row.locate()[2] is not None
        assert all(part in str(row) for part in (row.target, row.when, row.without_it))


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_undoes_its_patches(rows, make, fails):
    temporary = [row for row in rows if row.when.startswith("while tracing")]

    def targets():
        return [getattr(target := row.locate()[2], "__code__", target) for row in temporary]

    class Seen(Exception):
        pass

    def function(x):
        patched = {row.target for row, old, new in zip(temporary, before, targets(), strict=True) if old is not new}
        assert patched >= {row.target for row in temporary if row.library == make.__module__}
        assert function.__code__ is not code
        if fails:
            raise Seen
        return x * len(x)

    before, code = targets(), function.__code__
    with pytest.raises(Seen) if fails else nullcontext():
        anyshape.compile(function, strict=True)(make(3))
    assert all(old is new for old, new in zip(before, targets(), strict=True)) and function.__code__ is code


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("target", ["toy.inner:gone", "toy.inner:Gone.method", "toy.gone:number"])
def test_a_missing_target_is_reported_once_and_the_other_rows_are_installed(library, target, waits):
    inner = import_module("toy.inner")
    with pytest.warns(RuntimeWarning) as caught:
        patches = Patches(Rebind(target, str, "it breaks"), Rebind("toy.inner:number", str, ""), waits_for_import=waits)
        patches.install()
        patches.install()
    assert [str(warning.message) for warning in caught] == [
        f"anyshape cannot patch {target}, which toy 1.2 lacks. Without the patch, it breaks"
    ]
    assert inner.number == "1"


@pytest.mark.filterwarnings("error")
def test_a_row_for_other_releases_is_neither_installed_nor_reported(library):
    inner = import_module("toy.inner")
    Patches(Rebind("toy.inner:gone", str, "", ("1.0", "1.1")), Rebind("toy.inner:number", str, "", ("1.3", None)))
    assert inner.number == 1


@pytest.mark.filterwarnings("error")
def test_a_row_may_wait_for_the_user_to_import_its_module(library):
    patches = Patches(Rebind("toy.inner:number", lambda number: number + 1, ""), waits_for_import=True)
    for name in "toy", "toy.inner":
        patches.install()
        assert name not in sys.modules
        module = import_module(name)
    patches.install()
    patches.install()
    assert module.number == 2


def test_only_an_unsupported_transformers_gets_warnings(run_python):
    script = """
        import sys, warnings, torch, anyshape
        warnings.simplefilter("error", RuntimeWarning)
        anyshape.compile(lambda x: x)(torch.ones(1))
        assert "transformers" not in sys.modules
        import transformers.masking_utils, transformers.pytorch_utils
        anyshape.compile(lambda x: x)(torch.ones(1))

        from transformers.integrations import sdpa_attention
        sys.modules["transformers"].__version__ = "6.0.0"
        del sdpa_attention.use_gqa_in_sdpa
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
            for _ in range(2):
                anyshape.compile(lambda x: x)(torch.ones(1))
        print(*(warning.message for warning in caught), sep="\\n")
    """
    version, target = run_python(script).splitlines()
    assert version == "anyshape supports transformers 5.0 to 5.x, and has not been tested with this one, 6.0.0"
    assert "sdpa_attention:use_gqa_in_sdpa, which transformers 6.0.0 lacks" in target
