"""Functions that differ only in their constants share their code, and each still computes what it did."""

import ctypes
import math

import numpy as np
import pytest
import torch
from torch import nn

import anyshape
from anyshape.backends.cpu.program import ProgramBuilder
from anyshape.backends.llvm import toolchain
from anyshape.backends.llvm.ir import Function, Module, Pointer
from anyshape.backends.llvm.merging import merge_similar
from anyshape.backends.llvm.target import current_target


def merged_maps(emit, constants, x, element, lanes=0):
    """Maps `emit(value, constant)` over an array for each constant. Returns the count of functions and the results."""
    module, target = Module(), current_target()
    for number, constant in enumerate(constants):
        function = Function(module, f"map{number}", ["ptr", "ptr"])
        with function.loop(0, len(x), lanes or 1) as position:
            place = Pointer(function.parameters[0], element) + position
            place.store(emit(place.load(lanes), constant))
    names = list(module.functions)
    merged = merge_similar(list(module.functions.values()), lambda function: Pointer(function.parameters[1], "i64"))
    library, results = toolchain.Library(toolchain.compile_module(module, target), list(module.functions), {}), []
    for name in names:
        function, table = merged.get(name) or (module.functions[name], [])
        table, call = np.array(table, np.int64), ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(library[function.name])
        results.append(x.copy())
        call(results[-1].ctypes.data, table.ctypes.data)
    return len(module.functions), results


def test_a_division_by_a_constant_of_the_table_is_exact():
    divisors = [1, 2, 3, 7, 12, 49, 641, 2**31, 2**32 + 1, 2**62 + 5, 2**63 - 1]
    edges = [n * d + step for d in divisors for n in (1, (2**64 - 2) // d) for step in (-1, 0, 1)]
    x = np.array([0, 2**63, 2**64 - 1, *edges], np.uint64)
    count, results = merged_maps(lambda value, divisor: value // divisor, divisors, x, "i64")
    assert count == 1
    assert [result.tolist() for result in results] == [[n // d for n in x.tolist()] for d in divisors]


@pytest.mark.parametrize("lanes", [0, 4])
@pytest.mark.parametrize(("element", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_floats_keep_their_bits(element, dtype, lanes):
    constants, x = [0.0, -0.0, 0.1, -1e-40, math.inf, -math.inf, math.nan], np.arange(-4, 4).astype(dtype)
    count, results = merged_maps(lambda value, other: (value > 0).select(value, other), constants, x, element, lanes)
    assert count == 1
    assert [result.tobytes() for result in results] == [np.where(x > 0, x, dtype(c)).tobytes() for c in constants]


def polynomial(value, coefficients):
    result = value
    for coefficient in coefficients:
        result = result * value + coefficient
    return result


@pytest.mark.parametrize(
    ("emit", "reference", "constants", "functions"),
    [
        (lambda x, c: x * c[0] + c[1], None, [(3, -1), (-(2**63), 5), (0, 0)], 1),
        (lambda x, c: x.binary("sdiv", c[0]) + c[1], lambda x, c: x // c[0] + c[1], [(3, 1), (5, 2), (3, 4)], 2),
        (polynomial, None, [range(10), range(10, 20), range(10)], 2),
    ],
    ids=["merged", "a signed division", "too many for the registers"],
)
def test_a_constant_that_must_stay_keeps_functions_apart(emit, reference, constants, functions):
    x = np.arange(9)
    count, results = merged_maps(emit, constants, x, "i64")
    assert count == functions
    assert [result.tolist() for result in results] == [(reference or emit)(x, c).tolist() for c in constants]


def pyramid(levels):
    def level(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 1, 2), nn.BatchNorm2d(after), nn.ReLU())

    return nn.Sequential(*(level(16 * n, 16 * n + 16) for n in range(1, levels + 1))).eval()


@torch.no_grad()
def test_layers_of_other_widths_and_sizes_add_no_code():
    model = pyramid(7)
    fast = anyshape.compile(model, strict=True)
    for shape in (2, 16, 150, 67), (1, 16, 1, 1), (0, 16, 5, 5):
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), model(x))
    (program,) = fast.programs
    module = ProgramBuilder(program.schedule, current_target(), 2).module
    # The first layer reads a row-major image, and the last one writes one.
    widths = {current_target().panel_width(anyshape.float32, level[0].out_channels) for level in model[1:-1]}
    assert sum(name.startswith("MatmulKernel") for name in module.functions) <= len(widths) + 2 < len(model)


def test_a_process_compiles_a_register_tile_once(monkeypatch):
    optimised, texts = toolchain._optimised, []
    anyshape.compile(nn.Linear(9, 64).requires_grad_(False))(torch.ones(2, 9))
    monkeypatch.setattr(toolchain, "_optimised", lambda text, to: texts.append(text) or optimised(text, to))
    layer, x = nn.Linear(11, 128).requires_grad_(False), torch.randn(7, 11)
    torch.testing.assert_close(anyshape.compile(layer)(x), layer(x))
    assert any("declare void @tile" in text for text in texts)
    assert not any("define void @tile" in text for text in texts)
