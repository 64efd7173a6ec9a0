"""The disk cache saves work, and never changes an answer."""

import errno
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import torch
from archive.documents import edited, join, split
from archive.models import Encoder, tokens
from support import assert_close, raises_saying

import anyshape
from anyshape import settings
from anyshape.backends.cpu.pool import shared_pool
from anyshape.backends.llvm import cache, toolchain
from anyshape.backends.llvm.target import runnable_targets


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shared_pool()
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ANYSHAPE_CACHE_MB")
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """Gives the number of times that LLVM has run since it was last asked."""
    runs, optimised = [], toolchain._optimised
    monkeypatch.setattr(toolchain, "_optimised", lambda *args: runs.append(1) or optimised(*args))
    return lambda: (len(runs), runs.clear())[0]


def doubles(x=None):
    x = np.arange(5.0) if x is None else x
    assert_close(anyshape.compile(lambda x: x * 2)(x), x * 2)


def test_other_weights_reuse_the_code_and_errors_and_reports_still_work(compilations):
    anyshape.compile(Encoder())(*tokens(2, 5))
    assert compilations()
    fast = anyshape.compile(model := Encoder())
    assert_close(fast(*(inputs := tokens(3, 4))), model(*inputs))
    with pytest.raises(IndexError, match="index 77 is out of range for an embedding table of size 50"):
        fast(torch.full((3, 4), 77), inputs[1])
    with fast.profiling():
        fast(*inputs)
    assert "1 program" in str(fast.explain()) and compilations() == 0


def test_each_failure_in_mid_program_keeps_its_own_message(compilations):
    def function(x, i, j):
        count = i.sum().item()
        anyshape.check(count < 9, "too many")
        return x[i][:count] // j

    x, one = torch.arange(4), torch.tensor([1])
    for is_cold in True, False:
        fast = anyshape.compile(function)
        assert_close(fast(x, one + 1, one), function(x, one + 1, one))
        for args, cause in ((one * 9, one), "too many"), ((one * 5, one), "index 5"), ((one, one * 0), "by zero"):
            with raises_saying(anyshape.Error, cause):
                fast(x, *args)
        assert bool(compilations()) == is_cold


def test_graphs_that_differ_in_any_way_do_not_share_an_entry():
    functions = [
        lambda x, y: x * 0.0, lambda x, y: x * -0.0, lambda x, y: y * 0.0, lambda x, y: x * 0, lambda x, y: x * False,
        lambda x, y: x * x.shape[0], lambda x, y: x * y.shape[0], lambda x, y: x * (x.shape[0] // 2),
        lambda x, y: x[: min(len(x), len(y))], lambda x, y: x[: max(len(x), len(y))], lambda x, y: x.to(torch.int8),
        lambda x, y: (x + 1, y + 1), lambda x, y: (y + 1, x + 1),
    ]  # fmt: skip
    x, y = torch.arange(1, 6), torch.arange(7, 10)
    for function in functions * 2:
        assert repr(anyshape.compile(function)(x, y)) == repr(function(x, y))


def test_the_key_holds_hints_the_processor_the_threads_and_both_versions(compilations, monkeypatch):
    def is_miss(x=None):
        doubles(x)
        return compilations() > 0

    assert is_miss() and not is_miss()
    anyshape.mark_dynamic(hinted := np.ones(3), 0, hint_override=10**6)
    assert is_miss(hinted)
    changes = [
        (cache, "_OUR_CODE", "another"),
        (toolchain.llvm, "llvm_version_info", (99, 0, 0)),
        (shared_pool(), "threads", shared_pool().threads + 1),
        *((settings, "cpu_target", lambda name=name: name) for name in list(runnable_targets())[1:]),
    ]
    for change in changes:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert is_miss(), change
    assert not is_miss()


@pytest.mark.filterwarnings("ignore:anyshape")
def test_a_program_that_calls_python_is_cached_and_calls_its_own_kernel(compilations):
    for function in torch.lgamma, torch.digamma, torch.lgamma:
        compilations()
        assert_close(anyshape.compile(lambda x, f=function: f(x) + 1)(x := torch.rand(4) + 1), function(x) + 1)
    assert compilations() == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, data: path.write_bytes(b""),
        lambda path, data: path.write_bytes(data[:-9]),
        lambda path, data: path.write_bytes(data[:200] + bytes([data[200] ^ 1]) + data[201:]),
        lambda path, data: path.write_bytes(cache._checksum("0" * 64, data[16:]) + data[16:]),  # Another's.
        lambda path, data: path.chmod(0o666),
    ],
)
def test_an_entry_that_is_damaged_or_open_to_others_is_rebuilt(folder, compilations, damage):
    doubles()
    first = compilations()
    for path in folder.glob("code/*/*"):
        damage(path, path.read_bytes())
    doubles()
    assert compilations() == first > 0
    doubles()
    assert compilations() == 0


def test_it_is_private(folder):
    doubles()
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o700, 0o600}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_is_full_or_read_only_only_makes_it_slower(folder, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace" if code == errno.ENOSPC else "mkdir", refuse)
    doubles()
    assert not list(folder.glob("code/*/*"))


def test_a_file_in_place_of_the_folder_only_makes_it_slower(folder):
    folder.write_text("mine")
    doubles()
    assert folder.read_text() == "mine"


def test_it_keeps_to_its_limit_by_dropping_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "1")
    keys = [cache.key_of(str(number)) for number in range(400)]
    (stranger := folder / "code" / keys[0][0] / "notes.txt").parent.mkdir(parents=True)
    stranger.write_text("mine")
    for key in keys:
        cache.put(key, bytes(10_000))
        os.utime(folder / "code" / key[0] / key, (0, 1 + keys.index(key)))
        assert cache.get(keys[0])
    assert 0.9e6 < sum(entry.size for entry in cache.entries()) <= 1e6
    assert cache.get(keys[-1]) and not cache.get(keys[1])
    cache.clear()
    assert list(folder.glob("code/*/*")) == [stranger]


def test_its_settings(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "0")
    doubles()
    assert not folder.exists()
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "lots")
    with pytest.raises(anyshape.Error, match="ANYSHAPE_CACHE_MB must be a whole number"):
        doubles()
    monkeypatch.delenv("ANYSHAPE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert settings.cache_folder() in (tmp_path / ".cache/anyshape", tmp_path / "Library/Caches/anyshape")


def test_a_file_that_is_known_keeps_its_errors_and_takes_other_weights(saved, cold_and_warm):
    cold, warm = cold_and_warm(saved(Encoder(), inputs := tokens(2, 5)))
    assert str(warm) == str(cold) and str(warm.programs[0].graph) == str(cold.programs[0].graph)
    with pytest.raises(IndexError, match="index 77 is out of range for an embedding table of size 50"):
        warm(torch.full((2, 5), 77), inputs[1])
    assert_close(anyshape.load(saved(other := Encoder(), inputs))(*inputs), other(*inputs))


def test_a_file_that_is_known_is_still_checked(saved, cold_and_warm):
    cold_and_warm(path := saved(Encoder(), tokens(2, 5)))
    with pytest.raises(anyshape.ArchiveError, match="malformed"):
        anyshape.load(edited(path, lambda _, program: program["outputs"].append(10**6)))
    header, _, data = split(path)
    text = header["__metadata__"]["anyshape.document"]
    next(entry for entry in header.values() if len(set(entry.get("shape", ()))) == 2)["shape"].reverse()
    with pytest.raises(anyshape.ArchiveError, match="malformed"):
        anyshape.load(join(path.with_suffix(".reshaped"), header, text, data))
    path.write_bytes(path.read_bytes()[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(anyshape.ArchiveError, match="do not match its checksum"):
        anyshape.load(path)


def test_a_file_is_compiled_again_when_only_its_code_has_been_dropped(saved, folder):
    anyshape.load(path := saved(model := Encoder(), inputs := tokens(2, 5)))
    (kept,) = (entry for entry in folder.glob("code/*/*") if b"saved.plan" in entry.read_bytes())
    for entry in set(folder.glob("code/*/*")) - {kept}:
        entry.unlink()
    assert_close(anyshape.load(path)(*inputs), model(*inputs))


def test_what_a_users_kernel_may_have_shaped_is_not_kept(saved, folder):
    path = saved(lambda x: x + 1, [torch.ones(3)])
    with anyshape.relu.register("CompositeImplicitAutograd", lambda x: x):
        anyshape.load(path)
    assert not any(b"saved.plan" in entry.read_bytes() for entry in folder.glob("code/*/*"))


WORKER = """
import sys, numpy as np, anyshape
loaded = anyshape.load(sys.argv[1])
print(float(loaded([[1, 2, 3]], [[1, 1, 0]])["pooled"].sum()), *sys.modules)
"""


def test_processes_fill_it_together_and_the_next_compiles_nothing(saved):
    path = saved(model := Encoder(), tokens(2, 5))
    cache.clear()

    def start(seed):
        environment = os.environ | {"ANYSHAPE_LOGS": "cache", "PYTHONHASHSEED": str(seed)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", WORKER, path], env=environment, **pipes)

    outputs = [process.communicate() for process in list(map(start, range(3)))] + [start(9).communicate()]
    expected = model(torch.tensor([[1, 2, 3]]), torch.tensor([[1, 1, 0]]))["pooled"].sum().item()
    assert [float(out.split()[0]) for out, _ in outputs] == pytest.approx([expected] * 4, abs=2e-5)
    assert {line.split()[1] for line in outputs[-1][1].splitlines()} == {"hit"}
    assert not any("damaged" in log for _, log in outputs)
    needless = {"anyshape.schedule", "anyshape.jit.function", "anyshape.kernel.loops"}
    assert not needless & set(outputs[-1][0].split()), "these would slow a warm start"
