"""The examples run as their docstrings say."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
# A None in sys.modules would not do: the PyTorch front end loads when it finds the name there.
WITHOUT_TORCH = """
import runpy, sys

class NoTorch:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "torch":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, NoTorch())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_transformer_trains_without_torch_in_one_program():
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLES / "train_transformer.py", "--steps", "100"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[0] > 2 and losses[-1] < 0.7  # Without attention, log(3) = 1.1 is the least.
    shapes, programs, uncompiled = map(int, re.findall(r": (\d+)", done.stdout))
    assert shapes > 50 and (programs, uncompiled) == (1, 0)
