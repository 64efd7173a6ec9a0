import signal
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("guarded_calls.py")


def test_nothing_outside_an_input_or_a_weight_is_touched(target, run_python):
    assert run_python(SCRIPT, threads=2).endswith("no stray access")


def test_the_guard_pages_catch_a_read_of_one_element_too_many():
    script = (
        "from guarded_calls import *; x = np.asarray(guarded(sample(5), 'end'));"
        "anyshape.compile(lambda x: x.sum())(np.lib.stride_tricks.as_strided(x, (6,)))"
    )
    status = subprocess.run([sys.executable, "-B", "-c", script], cwd=SCRIPT.parent, check=False).returncode
    assert -status in (signal.SIGSEGV, signal.SIGBUS)
