"""A file that is damaged, foreign or dishonest is refused, and a save that fails leaves the earlier file whole."""

import gzip
import os
import pickle
import random
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from archive.documents import edited, join, node, split
from archive.models import Encoder, tokens
from support import assert_close

import anyshape
from anyshape import ArchiveError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    fast, path = anyshape.compile(Encoder().requires_grad_(False)), tmp_path_factory.mktemp("bad") / "good.anyshape"
    fast(*tokens(2, 5))
    anyshape.save(fast, path)
    return path


def test_every_truncation_is_called_one(original, tmp_path):
    data, path = original.read_bytes(), tmp_path / "short"
    for length in *range(120), *range(120, len(data), 97), len(data) - 1:
        path.write_bytes(data[:length])
        with pytest.raises(ArchiveError, match=f"cannot load {path}: it is {'truncated' if length else 'empty'}"):
            anyshape.load(path)


def test_every_flipped_bit_is_called_damage(original, tmp_path):
    data, path, choose = original.read_bytes(), tmp_path / "flipped", random.Random(0)
    for bit in *range(8 * 110), *choose.sample(range(8 * len(data)), 200):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        path.write_bytes(changed)
        with pytest.raises(ArchiveError, match="damaged"):
            anyshape.load(path)
    path.write_bytes(data + b"\n")
    with pytest.raises(ArchiveError, match="damaged"):
        anyshape.load(path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: safetensors.torch.save_file({"w": torch.ones(3)}, path), "a plain safetensors checkpoint"),
        (lambda path: torch.save({"w": torch.ones(3)}, path), "a PyTorch checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps({"w": 1})), "a pickle"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d\n"), "Git LFS"),
        (lambda path: path.write_text("<!DOCTYPE html><title>404</title>"), "a web page"),
        (lambda path: path.write_bytes(gzip.compress(b"model")), "gzip"),
        (lambda path: path.write_text("hello"), "not an anyshape file"),
        (lambda path: path.mkdir(), "a folder"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_a_foreign_file_is_told_for_what_it_is(tmp_path, write, cause):
    write(tmp_path / "file")
    with pytest.raises(ArchiveError, match=cause):
        anyshape.load(tmp_path / "file")


def _arguments(operator, **arguments):
    return lambda document, program: node(program, operator)["args"].update(arguments)


def _nested(depth, wrap, core):
    return core if not depth else _nested(depth - 1, wrap, wrap(core))


def _sizes(count, formula):
    """Adds formulas that each use the one before, and returns the last."""

    def edit(document, program):
        for position in range(first := len(program["sizes"]), first + count):
            program["sizes"].append(formula({"size": position - 1 if position > first else 0}))
        program["traces"][0]["result"] = {"int": {"size": position}}

    return edit


DISHONEST = [
    (lambda d, p: d.update(version=2), "newer anyshape: it is in version 2"),
    (lambda d, p: p.update(device="tpu"), "newer anyshape: a program has the field 'device'"),
    (lambda d, p: node(p, "anyshape::tanh").update(op="prim::fft"), "newer anyshape: .* the operator 'prim::fft'"),
    (lambda d, p: node(p, "anyshape::tanh").update(op="anyshape::randn"), "the operator 'anyshape::randn'"),
    (_arguments("prim::sum", keep=True), "newer anyshape: it gives prim::sum the argument 'keep'"),
    (_arguments("prim::sum", axes=None), r"(?s)newer anyshape.*sum.*axes"),
    (_arguments("prim::sum", axes=[7]), "malformed"),
    (_arguments("anyshape::tanh", x={"value": 10**6}), "there is no value 1000000"),
    (_arguments("prim::stride", start=40, length=3), "prim::stride do not fit"),
    (_arguments("prim::matmul", right={"value": 0}), "malformed"),
    (lambda d, p: p["traces"][0]["weights"].reverse(), "malformed"),
    (lambda d, p: p["traces"][0]["arguments"].pop("mask"), "do not supply every input"),
    (lambda d, p: p.update(nodes=[{"op": "", "args": {}}] * 500_001), "limit of 500,000 nodes"),
    (lambda d, p: p.update(traces=p["traces"] * 1025), "limit of 1,024 traces"),
    (lambda d, p: p["inputs"][0].update(axes=list(range(65))), "limit of 64 axes"),
    (lambda d, p: d.update(name="n" * 100_001), "limit of 100,000 characters"),
    (lambda d, p: p["traces"][0].update(result=_nested(70, lambda x: {"list": {"items": [x]}}, 1)), "of nesting"),
    (_sizes(300, lambda last: {"floor_div": [last, {"size": 1}]}), "levels in the formula"),
    (_sizes(40, lambda last: {"sum": [[1, last, last], [1, {"size": 1}]]}), "over the limit"),
]


@pytest.mark.parametrize(("edit", "cause"), DISHONEST, ids=[cause for _, cause in DISHONEST])
def test_a_valid_checksum_earns_no_trust(original, edit, cause):
    path = edited(original, edit)
    with pytest.raises(ArchiveError, match=cause):
        anyshape.load(path)


def test_json_that_is_nested_without_end_or_lies_about_bytes(original, tmp_path):
    header, document, data = split(original)
    with pytest.raises(ArchiveError, match="of nesting"):
        anyshape.load(join(tmp_path / "deep", header, "[" * 10**6, data))
    header["places"]["shape"][0] += 1
    with pytest.raises(ArchiveError, match="do not match its shape"):
        anyshape.load(join(tmp_path / "large", header, document, data))


def test_what_a_file_leaves_unchecked_is_checked_all_the_same(original):
    def drop_checks(document, program):
        program["traces"][0].pop("checks")
        program.pop("facts")

    loaded = anyshape.load(edited(original, drop_checks))
    assert_close(loaded(*(inputs := tokens(2, 32))), anyshape.load(original)(*inputs))
    for ids, mask in tokens(2, 10**5), (tokens(2, 9)[0], tokens(2, 3)[1]):
        with pytest.raises(anyshape.ShapeError):
            loaded(ids, mask)

    loaded = anyshape.load(edited(original, lambda d, p: p["traces"][0].pop("checks")))  # Facts that nothing tests.
    with pytest.raises(anyshape.ShapeError):
        loaded(*tokens(2, 33))


def test_a_count_that_the_data_does_not_bear_out_never_shows_stale_memory(saved):
    path = saved(lambda x, other: x.nonzero(), [torch.ones(3).bool(), torch.ones(3).bool()])
    loaded = anyshape.load(edited(path, _arguments("prim::true_positions", mask={"value": 1})))
    assert loaded([True, False], [False, True]).tolist() == [[1]]
    with pytest.raises(anyshape.Error, match="the count that the file promised"):
        loaded([True, True], [False, True])


def test_no_text_of_a_file_reaches_generated_code_or_a_format_string(original):
    mark = 'QUUX"\n{0.__class__}\x1b[2J'

    def rename(document, program):
        document["name"] = mark
        for number, one in enumerate([*program["inputs"], *program["sizes"]]):
            one.update({key: f"{mark}{number}" for key in ("name", "symbol") if key in one})
        for one in program["nodes"]:
            one["at"] = [mark, 1]
        node(program, "prim::check_index")["args"]["target"] = mark
        for check in program["traces"][0]["checks"]:
            check.update({"message": [mark], "fix": [mark]} if "error" in check else {})

    modules = []
    text_of = anyshape.backends.llvm.ir.Module.__str__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(anyshape.backends.llvm.ir.Module, "__str__", lambda m: modules.append(text_of(m)) or modules[-1])
        loaded = anyshape.load(edited(original, rename))
    assert len(modules) >= 3 and not any("QUUX" in text for text in modules)
    for inputs in tokens(2, 33), ([[50]], [[1]]):
        with pytest.raises(anyshape.ShapeError, match=r"\{0.__class__\}") as error:
            loaded(*inputs)
        assert "\x1b" not in str(error.value)


SAVER = """
import os, resource, signal, sys, numpy as np, anyshape
weight = np.ones(1 << 20)
fast = anyshape.compile(lambda x: x + weight)
fast(np.ones(1))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
anyshape.save(fast, sys.argv[1])
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_save_that_is_killed_or_runs_out_of_room_leaves_the_earlier_file(original, tmp_path, is_killed):
    """The system stops it an eighth of the way through: by a fatal signal, or by failing the write."""
    (path := tmp_path / "model").write_bytes(original.read_bytes())
    command = [sys.executable, "-c", SAVER, path, "SIG_DFL" if is_killed else "SIG_IGN"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert path.read_bytes() == original.read_bytes()
    if is_killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert f"File too large: '{path}'" in done.stderr and list(tmp_path.iterdir()) == [path]
