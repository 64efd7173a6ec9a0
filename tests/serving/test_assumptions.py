"""What anyshape assumes of other software, against that software's own headers, and what it says of other releases."""

import re
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
import torch

from anyshape.system import cpython
from anyshape.system.versions import SUPPORTED, relying_on
from anyshape.tensor import dlpack_layout as dlpack

ROOT = Path(__file__).parents[2]


def assert_c_agrees(header, facts):
    if not shutil.which("cc") or not header.exists():
        pytest.skip(f"needs a C compiler and {header.name}")
    lines = [f'#include "{header}"', "#include <stddef.h>", "#define WORD(type, field) offsetof(type, field) / 8"]
    lines += [f'_Static_assert({theirs} == {ours}, "{theirs}");' for theirs, ours in facts.items()]
    done = subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_layout_of_pythons_objects():
    facts = {
        "WORD(PyObject, ob_type)": cpython.OBJECT_TYPE,
        "WORD(PyVarObject, ob_size)": cpython.TUPLE_LENGTH,
        "WORD(PyTupleObject, ob_item)": cpython.TUPLE_ITEMS,
        "METH_FASTCALL": cpython.METH_FASTCALL,
        "Py_EQ": cpython.PY_EQ,
        **{f"WORD(PyMethodDef, ml_{name})": word for word, name in enumerate(["name", "meth", "flags", "doc"])},
    }
    if word := cpython.dict_version_word():
        facts["WORD(PyDictObject, ma_version_tag)"] = word
    assert_c_agrees(Path(sysconfig.get_path("include"), "Python.h"), facts)


def test_the_layout_of_dlpack():
    tensor = {"data": "DATA", "device": "DEVICE", "ndim": "RANK_AND_DTYPE", "shape": "SHAPE", "strides": "STRIDES"}
    codes = {"Int": "SIGNED", "UInt": "UNSIGNED", "Float": "FLOAT", "Bfloat": "BFLOAT", "Bool": "BOOL"}
    facts = {
        **{f"WORD(DLTensor, {theirs})": getattr(dlpack, ours) for theirs, ours in tensor.items()},
        **{f"kDL{theirs}": getattr(dlpack, ours) for theirs, ours in codes.items()},
        **{
            f"offsetof(DLTensor, dtype.{name})": dlpack.TYPE_CODE_BYTE + byte
            for byte, name in enumerate(["code", "bits", "lanes"])
        },
        "WORD(DLTensor, byte_offset)": dlpack.BYTE_OFFSET,
        "WORD(DLManagedTensor, dl_tensor)": 0,
        "WORD(DLManagedTensorVersioned, version)": dlpack.VERSION,
        "WORD(DLManagedTensorVersioned, deleter)": dlpack.DELETER,
        "WORD(DLManagedTensorVersioned, dl_tensor)": dlpack.TENSOR,
        "sizeof(DLManagedTensorVersioned)": 8 * dlpack.MANAGED_WORDS,
        "WORD(DLPackExchangeAPI, managed_tensor_to_py_object_no_sync)": dlpack.API_TO_OBJECT,
        "WORD(DLPackExchangeAPI, dltensor_from_py_object_no_sync)": dlpack.API_VIEW,
        "DLPACK_MAJOR_VERSION": dlpack.MAJOR_VERSION,
        "kDLCPU": dlpack.DEVICE_CPU,
        "kDLCUDA": dlpack.DEVICE_CUDA,
    }
    assert_c_agrees(Path(torch.__file__).parent / "include/ATen/dlpack.h", facts)


def test_only_private_py_and_the_patch_table_name_what_is_private_to_pytorch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]|\._(schema|version)\b")
    files = [path for path in (ROOT / "src").rglob("*.py") if private.search(re.sub("`.*?`", "", path.read_text()))]
    assert sorted(files) == [ROOT / "src/anyshape/frontends/torch" / x for x in ("patches/table.py", "private.py")]


def test_the_package_asks_for_the_supported_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest, newest = SUPPORTED["torch"]
    assert project["optional-dependencies"]["torch"] == [f"torch>={oldest},<2.{int(newest[2:]) + 1}"]
    assert SUPPORTED["transformers"] == ("5.0", "5.x")
    assert "transformers>=5,<6" in project["optional-dependencies"]["hf"]
    assert f"llvmlite>={SUPPORTED['llvmlite'][0]}" in project["dependencies"]
    assert project["optional-dependencies"]["cuda"] == [f"triton>={SUPPORTED['triton'][0]}"]
    assert project["requires-python"] == f">={SUPPORTED['Python'][0]}"


@pytest.mark.parametrize("version", ["2.9.1+cpu", "2.15.0a0", "3.0"])
def test_another_release_gets_a_warning_or_an_error_that_names_the_supported_ones(version):
    with pytest.warns(RuntimeWarning, match="supports torch 2.11 to 2.14"), relying_on("torch", version):
        pass
    with pytest.raises(ImportError, match=r"2\.11 to 2\.14.*_gone"), relying_on("torch", version):
        torch._gone()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("torch", "2.11.0+cu130"),
        ("torch", "2.14.9"),
        ("llvmlite", "1.0rc1"),
        ("transformers", "5.0.0"),
        ("transformers", "5.99.0.dev0"),
    ],
)
def test_a_supported_release_gets_no_warning(name, version):
    with relying_on(name, version):
        pass


def test_a_free_threaded_python_is_refused(run_python):
    script = """
        import sys
        sys.abiflags = "t"
        try:
            import anyshape
        except ImportError as error:
            print(error)
    """
    assert "free-threaded" in run_python(script)
