"""Code for every target, whether or not this processor runs it, read as assembly."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import anyshape
from anyshape.backends.cpu.pool import pool_module
from anyshape.backends.cpu.program import ProgramBuilder
from anyshape.backends.llvm.target import BASELINES
from anyshape.backends.llvm.toolchain import COMPILING, _machine, _optimised, compile_module
from anyshape.passes import pack_weights, split_off_prepacking
from anyshape.schedule import schedule

# What the arithmetic must use, and what the least processor of the kind lacks.
INSTRUCTIONS = {
    "avx512": (r"vfmadd\w+ps\s.*%zmm", r"\bfmaf?\b|__\w+[bh]f"),
    "avx2": (r"vfmadd\w+ps\s.*%ymm", r"%zmm|%k[1-7]|\bfmaf?\b|__\w+[bh]f"),
    "sse2": (r"\tmulps\s.*%xmm", r"%[yz]mm|\tv[a-z]|\t(round|blend|pmulld)|\bfmaf?\b|__\w+[bh]f"),
    "neon": (r"fmla\sv\d+\.4s", r"\bz\d+\.[sd]|\bfmaf?\b|__\w+[bh]f"),
}
WEIGHT, DENSE, DEPTHWISE = torch.ones(24, 40), torch.ones(16, 16, 3, 3), torch.ones(16, 1, 3, 3)
FUNCTIONS = {
    "matmul": lambda x: F.gelu(x @ WEIGHT),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "convolutions": lambda x: F.conv2d(F.conv2d(x.expand(1, 16, -1, -1, -1)[:, :, 0], DENSE), DEPTHWISE, groups=16),
    "softmax": lambda x: x.softmax(-1),
    "halves": lambda x: (x.half().tanh(), x.bfloat16().exp()),
}


def assembly_of(module, target):
    with COMPILING:
        return _machine(target).emit_assembly(_optimised(str(module), _machine(target)))


@pytest.fixture(scope="module", params=list(FUNCTIONS))
def graph(request):
    fast = anyshape.compile(FUNCTIONS[request.param])
    fast(torch.ones(2, 5, 24))
    return fast.programs[0].graph


@pytest.mark.parametrize("name", list(BASELINES))
def test_each_target_uses_its_widest_vectors_and_nothing_that_it_lacks(graph, name):
    target, (needed, absent) = BASELINES[name], INSTRUCTIONS[name]
    _, main = split_off_prepacking(pack_weights(graph, target))
    assembly = assembly_of(ProgramBuilder(schedule(main), target, 4).module, target)
    assert re.search(needed, assembly)
    assert not re.search(absent, assembly)


def test_code_for_an_apple_processor_calls_only_the_c_library_and_our_own_functions(graph):
    apple = replace(BASELINES["neon"], triple="arm64-apple-darwin24", cpu="apple-m1")
    _, main = split_off_prepacking(pack_weights(graph, apple))
    module = ProgramBuilder(schedule(main), apple, 4).module
    called = set(re.findall(r"\tbl?\t_(\w+)$", assembly_of(module, apple), re.MULTILINE))
    declared = set(re.findall(r"@(\w+)\(", str(module)))
    assert called and called - declared <= {"bzero", "memcpy", "memset"}


@pytest.mark.parametrize(("name", "machine", "pause"), [("sse2", 62, "pause"), ("neon", 183, "isb")])
def test_the_pool_compiles_for_both_architectures(name, machine, pause):
    target = BASELINES[name]
    assert f"\t{pause}" in assembly_of(pool_module(target), target)
    assert compile_module(pool_module(target), target)[18] == machine  # The ELF header's number for it.


def test_the_environment_picks_the_target_at_each_compilation(monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CPU_TARGET", "z80")
    fast = anyshape.compile(lambda x: x + 1)
    with pytest.raises(ValueError, match="ANYSHAPE_CPU_TARGET is 'z80', but this processor runs only"):
        fast(torch.ones(3))
    monkeypatch.delenv("ANYSHAPE_CPU_TARGET")
    assert fast(torch.ones(3)).tolist() == [2, 2, 2]
