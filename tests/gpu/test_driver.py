"""What we assume of the driver: its header, and which assembler's code it loads."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from gpu import structures
from gpu.placing import needs_simulator
from support import raises_saying

import anyshape
from anyshape.backends.cuda import functions, toolchain

triton = pytest.importorskip("triton")
HEADER = Path(triton.__file__).parent / "backends/nvidia/include/cuda.h"
needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="it reads cuda.h with a C compiler")


def run_c_compiler(option, text):
    command = ["cc", option, "-include", "stddef.h", "-include", HEADER, "-x", "c", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_c
def test_the_simulator_has_the_layouts_and_constants_of_the_header():
    facts = [f"{name} == {value}" for name, value in vars(structures).items() if name.startswith("CU")]
    for name, structure in structures.IN_THE_HEADER.items():
        facts.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        for field, kind in structure._fields_:
            facts.append(f"offsetof({name}, {field}) == {getattr(structure, field).offset}")
            facts.append(f"sizeof((({name} *) 0)->{field}) == {ctypes.sizeof(kind)}")
    run_c_compiler("-fsyntax-only", "\n".join(f'_Static_assert({fact}, "{fact}");' for fact in facts))


@needs_c
def test_the_simulator_has_the_functions_of_the_header():
    from gpu.simulator import Simulator

    declared = dict(re.findall(r"CUresult (cu\w+)\(([^)]*)\)", run_c_compiler("-E", "")))
    ours = {name: method.__code__.co_argcount - 1 for name, method in vars(Simulator).items() if name.startswith("cu")}
    assert ours == {name: 0 if declared[name] == "void" else declared[name].count(",") + 1 for name in ours}


@pytest.mark.parametrize("architecture", [86, 90, 100])
def test_the_release_of_the_assembler_is_the_one_that_triton_uses(architecture):
    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", architecture, 32))
    assert f"release {toolchain.assembler_release(architecture)}," in backend.hash()


@pytest.fixture
def doubles(gpu, monkeypatch, tmp_path):
    """Compiles a function anew, with a disk cache, for a driver and an assembler."""
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "64")
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path))

    def run(driver_version, assembler):
        monkeypatch.setattr(gpu, "driver_version", driver_version)
        monkeypatch.setattr(toolchain, "assembler_release", lambda architecture: assembler)
        monkeypatch.setattr(functions, "_loaded", {})
        return anyshape.compile(lambda x: x * 2)(anyshape.tensor([1.0, 2.0], device="cuda")).tolist()

    return run


@needs_simulator
@pytest.mark.parametrize(("driver_version", "assembler"), [(12000, "12.9"), (13000, "12.8"), (13000, "13.4")])
def test_a_driver_loads_code_up_to_its_major_release(doubles, driver_version, assembler):
    assert doubles(driver_version, assembler) == [2, 4]


@needs_simulator
def test_an_older_driver_is_told_what_to_install_even_if_the_cache_has_the_code(doubles):
    doubles(13000, "13.4")
    with raises_saying(anyshape.DeviceError, r"(?s)CUDA 12\.4.*13\.4.*driver for CUDA 13 or .*triton==3\.6"):
        doubles(12040, "13.4")
    with raises_saying(anyshape.DeviceError, r"CUDA 11\.8(?s:.*)driver for CUDA 12 or later$"):
        doubles(11080, "12.8")
