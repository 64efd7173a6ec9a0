import ast
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("first", "count"), [(0, 100), pytest.param(1000, 5000, marks=pytest.mark.slow)])
def test_a_changed_file_is_refused_or_runs_as_it_says(first, count, tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzzing.py"), str(first), str(count), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{done.stdout[-20:]}{done.stderr}"
    outcomes = ast.literal_eval(done.stdout.splitlines()[-1])
    assert min(outcomes["refused"], outcomes["compared"]) > count // 12
