"""The integer kernels, on every target and with every extension that this processor has."""

import ctypes
import re

import numpy as np
import pytest
import torch
from backends import integer_tiles
from backends.test_targets import assembly_of
from support import assert_close

import anyshape
from anyshape.backends.cpu.integers import amx
from anyshape.backends.cpu.integers.tiles import IntegerTile
from anyshape.backends.llvm.ir import Function, Module
from anyshape.backends.llvm.target import BASELINES, current_target, host_extensions
from anyshape.backends.llvm.toolchain import Library, compile_module
from anyshape.ops.quantization import PackIntegers, Rotate


def test_each_tile_is_exact_at_its_extremes(integer_target):
    integer_tiles.check_tiles()


@pytest.mark.parametrize("precision", [pytest.param("int16", marks=pytest.mark.slow), "int8"])
def test_no_sum_overflows_or_saturates(integer_target, precision):
    integer_tiles.check_worst_rounding(precision)


@pytest.mark.skipif("amx-int8" not in host_extensions("avx512"), reason="needs AMX")
def test_a_process_that_is_refused_amx_uses_vnni(monkeypatch):
    monkeypatch.setattr(amx, "_TILE_DATA", 63)  # Linux knows no such feature.
    monkeypatch.setattr(amx, "_emit", lambda *_: None)
    integer_tiles.check_tile(8, 100, 70, [40])


@pytest.mark.skipif("amx-int8" not in host_extensions("avx512"), reason="needs AMX")
def test_another_librarys_configuration_of_amx_outlasts_a_call():
    module, names = Module(), ["ldtilecfg", "sttilecfg"]
    for name in names:
        (function := Function(module, name, ["ptr"])).call(f"llvm.x86.{name}", function.parameters)
    library = Library(compile_module(module, current_target()), names, {})
    load, store = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library[name]) for name in names)
    integer_tiles.check_tile(8, 100, 70, [40])  # It gets the permission.
    theirs, found = bytes([1, *[0] * 15, 32, *[0] * 31, 5, *[0] * 15]), ctypes.create_string_buffer(64)
    load(theirs)
    integer_tiles.check_tile(8, 16, 16, [8])  # So small a product runs on this thread.
    store(found)
    load(bytes(64))
    assert found.raw == theirs


def test_a_product_of_int8_tensors_is_exact(integer_target):
    weight = torch.randint(-128, 128, (70, 300), dtype=torch.int8)
    weight[0], weight[1] = -128, 127
    fast = anyshape.compile(lambda x: (x.double() @ weight.double().T).int(), strict=True)
    for rows in 1, 40:
        x = torch.randint(-128, 128, (2, rows, 300), dtype=torch.int8)
        x[0, 0], x[1, 0] = -128, 127
        assert torch.equal(fast(x), x.int() @ weight.int().T)
    assert "IntegerMatmulKernel" in {type(launch.kernel).__name__ for launch in fast.programs[0].schedule.launches}


def test_an_int8_weight_of_a_float_product_stays_int8(target):
    weight, scales = torch.randint(-128, 128, (70, 50), dtype=torch.int8), torch.rand(70) / 1000
    fast, x = anyshape.compile(lambda x: x @ weight.T.float() * scales, strict=True), torch.randn(9, 50)
    assert_close(fast(x), x @ weight.T.float() * scales)
    assert anyshape.int8 in [value.dtype for value in fast.programs[0].prepacking.outputs]


@pytest.mark.parametrize("length", [16, 32, 576, 1536, 16 * 7 * 5 * 11])
def test_a_rotation_keeps_dot_products_and_undoes_itself(length):
    x = anyshape.randn(3, length)
    once, twice = anyshape.compile(lambda x: (y := Rotate.operator(x.view(-1, length)), Rotate.operator(y)))(x)
    assert_close((once, Rotate().decompose(x), twice), (Rotate.operator(x), Rotate.operator(x), x))
    assert_close(once @ once.T / length, x @ x.T / length)


def test_packing_agrees_with_its_reference():
    matrix = anyshape.tensor(np.random.default_rng(0).integers(-999, 999, (128, 12), np.int16))
    fast = anyshape.compile(lambda x: PackIntegers.operator(x, 64), shapes="static")
    assert_close(fast(matrix), PackIntegers.operator(matrix, 64))


@pytest.mark.parametrize(
    ("name", "extensions", "bits", "instruction"),
    [
        ("avx512", ["avx512vnni"], 8, r"vpdpbusd\s.*%zmm"),
        ("avx512", ["avx512vnni"], 16, r"vpdpwssd\s.*%zmm"),
        ("avx512", [], 8, r"vpmaddubsw\s.*%zmm"),
        ("avx512", [], 16, r"vpmaddwd\s.*%zmm"),
        ("avx2", ["avxvnni"], 8, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        ("avx2", ["avxvnni"], 16, r"\{vex\}\s+vpdpwssd\s.*%ymm"),
        ("avx2", [], 8, r"vpmaddubsw\s.*%ymm"),
        ("avx2", [], 16, r"vpmaddwd\s.*%ymm"),
        ("sse2", [], 16, r"\tpmaddwd\s"),
        ("neon", ["dotprod"], 8, r"sdot\s"),
        ("neon", [], 8, r"sadalp\s"),
        ("neon", [], 16, r"smlal2?\s"),
    ],
)
def test_each_tile_uses_its_instruction_and_keeps_its_sums_in_registers(name, extensions, bits, instruction):
    target, module = BASELINES[name].extended(extensions), Module()
    tile = IntegerTile(target, bits)
    tile.routine(module)
    assembly = assembly_of(module, target)
    products = tile.height * (tile.height + 1) // 2 * tile.width // target.lanes
    assert len(re.findall(instruction, assembly)) >= products
    assert not re.search(r"(16|32|64)-byte (Folded )?Reload", assembly) or name == "neon"
