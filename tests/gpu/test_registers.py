"""No variant of attention spills registers on sm_90. Nothing is run: the assembler's own report says so."""

import re
import subprocess
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from gpu.placing import needs_simulator

import anyshape
from anyshape.backends.cuda import attention, toolchain
from anyshape.backends.cuda.routines import Target

triton = pytest.importorskip("triton")
pytestmark = needs_simulator
compile_function = toolchain.compile_function  # The simulator replaces it.
HOPPER = Target(90, 132, 232448)
MASKS = {
    "none": lambda dtype: None,
    "causal": lambda dtype: None,
    "keys": lambda dtype: torch.ones(2, 1, 1, 5, dtype=torch.bool),
    "pairs": lambda dtype: torch.ones(2, 1, 3, 5, dtype=torch.bool),
    "bias": lambda dtype: torch.ones(2, 4, 3, 5, dtype=dtype),
}
# A head size of None changes from call to call. Those that are no multiple of 8 are read one element at a time.
CASES = [
    *product(["float16"], [64, 128, 256, 100, None], ["causal", "keys", "pairs"]),
    *product(["float16"], [64], ["none", "bias"]),
    *product(["bfloat16"], [32, 60, 80, 132], ["bias"]),
    *product(["float32", "float64"], [64, 128, None], ["bias"]),
]


@pytest.fixture
def spills(on_gpu, monkeypatch, tmp_path):
    """Gives the bytes of stack that each variant of an attention needs for each thread."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def stack_bytes(source):
        (path := tmp_path / "cubin").write_bytes(compile_function(toolchain.function_of(source), source, HOPPER).code)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
        return int(re.search(r"STACK:(\d+)", usage)[1])

    def measure(dtype, head_size, mask, widths=(32, 64), variants=slice(None)):
        def attend(q, k, v, bias):
            if head_size:
                q, k, v = (x.unflatten(-1, (4, head_size)).transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=mask == "causal")

        dtype, fast = getattr(torch, dtype), anyshape.compile(attend)
        shapes = ((2, n, 4 * head_size) if head_size else (2, 4, n, 24) for n in (3, 5, 5))
        fast(*(torch.ones(shape, dtype=dtype) for shape in shapes), MASKS[mask](dtype))
        sources = [source for source in fast.programs[0]._main._functions._sources if source.name == "attention"]
        return [stack_bytes(toolchain.with_indices(source, bits)) for bits in widths for source in sources[variants]]

    return measure


def test_the_largest_masked_tile_stays_in_registers(spills):
    assert spills("float16", 64, "pairs", [32], slice(-1, None)) == [0]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "head_size", "mask"), CASES)
def test_no_variant_spills(spills, dtype, head_size, mask):
    assert set(stacks := spills(dtype, head_size, mask)) == {0}, stacks


@pytest.mark.slow
def test_a_tile_that_is_too_large_is_noticed(spills, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_KEYS", 256)
    assert spills("float16", 64, "pairs", [32], slice(-1, None))[0] > 0
