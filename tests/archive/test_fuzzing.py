import ast
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshape import Schema
from anyshape.errors import SchemaError

SCHEMAS = Path(__file__).with_name("schemas.txt").read_text().splitlines()
TOKENS = [*"()[],*?!=|\"'\\.-0é\0\n", "::", "->", "...", "Tensor", "int", "Dict(", "(a!)", "None", "1e999", "9" * 5000]


@pytest.mark.parametrize(("first", "count"), [(0, 100), pytest.param(1000, 5000, marks=pytest.mark.slow)])
def test_a_changed_file_is_refused_or_runs_as_it_says(first, count, tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzzing.py"), str(first), str(count), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{done.stdout[-20:]}{done.stderr}"
    outcomes = ast.literal_eval(done.stdout.splitlines()[-1])
    assert min(outcomes["refused"], outcomes["compared"]) > count // 12


@settings(max_examples=400)
@given(
    st.sampled_from(SCHEMAS),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 6), st.sampled_from(TOKENS), st.sampled_from([1, 2, 3000]))),
)
def test_a_changed_schema_prints_back_or_raises_a_schema_error(text, edits):
    for start, length, token, times in edits[:3]:
        text = text[:start] + (token * times)[:20_000] + text[start + length :]
    try:
        schema = Schema.parse(text)
    except SchemaError:
        return
    assert Schema.parse(str(schema)) == schema


@pytest.mark.parametrize(
    "arguments",
    ["(" * 5000 + "int x", "int" + "[]" * 5000 + " x", "int[] x=" + "[" * 5000, "int x=" + "9" * 5000],
    ids=len,
)
def test_a_schema_without_bounds_is_refused(arguments):
    with pytest.raises(SchemaError):
        Schema.parse(f"t::f({arguments}) -> ()")
