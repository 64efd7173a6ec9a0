"""Small unmodified models of other libraries, each at three shapes: anyshape beside eager PyTorch on a CPU.

Each case has its own process, and anyshape has no cache. The exit status is 1 if any case is wrong, is under 0.9 of
eager's speed, or keeps being traced. Weights are random, except that sentence-transformers downloads one small model.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from cases import CASES
from measurement import Measurement, Result

import anyshape
from anyshape.settings import thread_count

LEGEND = """\
error   The largest difference from eager, relative to the tensor's largest element
first   The first call
calls   Once warm: whole if programs served every call, eager if none ran, and otherwise split
native  The share of a warm, profiled pass that is spent in the programs' kernels
eager   Eager's mean time for a call, from the least at each shape
speed   Eager's time over anyshape's
"""
_ROW = "{:<22}{:<8}{:>7}{:>9}{:>10}{:>8}{:>7}{:>8}{:>10}{:>7}"
_LINES_SHOWN = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"the cases to run (default: all): {', '.join(CASES)}")
    add("--seconds", type=float, default=1.5, help="for timing a case, in at least five rounds (default: %(default)s)")
    add("--timeout", type=float, default=180, help="the most seconds for a case (default: %(default)s)")
    add("--eager", action="store_true", help="run eager on both sides, which tests the cases and shows the noise")
    add("--verbose", action="store_true", help="show all that the cases print, such as warnings and logs")
    add("--result", type=Path, help=argparse.SUPPRESS)  # A case's own process writes its result here.
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no case named {', '.join(unknown)}; the cases are {', '.join(CASES)}")
    if options.result:
        return measure_here(options)
    os.environ["ANYSHAPE_CACHE_MB"] = "0"
    sys.stdout.reconfigure(line_buffering=True)

    print(f"torch {torch.__version__}, {thread_count()} threads\n\n{LEGEND}")
    print(_ROW.format("case", "result", "error", "first", "programs", "traces", "calls", "native", "eager", "speed"))
    start, names = time.perf_counter(), options.names or list(CASES)
    failed = [name for name in names if not run_case(name, options)]
    print(f"\n{len(names) - len(failed)} of {len(names)} passed in {time.perf_counter() - start:.0f} s")
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


def measure_here(options: argparse.Namespace) -> None:
    torch.set_num_threads(thread_count())
    with torch.no_grad():
        measurement = Measurement(options.names[0], (lambda model: model) if options.eager else anyshape.compile)
        result = measurement.run(options.seconds, expects_programs=not options.eager)
    options.result.write_text(json.dumps(vars(result)))


def run_case(name: str, options: argparse.Namespace) -> bool:
    """Runs a case in a process of its own, prints its row, and returns whether it passed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        command = [sys.executable, __file__, name, f"--result={path}", f"--seconds={options.seconds}"]
        command += ["--eager"] * options.eager
        output = None if options.verbose else subprocess.PIPE
        try:
            process = subprocess.run(command, stdout=output, stderr=output, text=True, timeout=options.timeout)
        except subprocess.TimeoutExpired:
            print_row([name, "timeout"], [f"it took over {options.timeout:g} s"])
            return False
        if process.returncode:
            last_lines = (process.stderr or "").splitlines()[-_LINES_SHOWN:]
            print_row([name, "error"], [*last_lines, f"its exit status was {process.returncode}"])
            return False
        result = Result(**json.loads(path.read_text()))
    cells = [name, "wrong" if result.differences else "right", "" if result.differences else f"{result.error:.0e}"]
    cells += [f"{result.first_seconds:.2f} s", str(result.programs), str(result.traces), result.calls]
    cells += [f"{result.native_share:.0%}", f"{result.eager_seconds * 1e3:.2f} ms", f"{result.speed:.2f}"]
    print_row(cells, failures := result.differences + result.shortfalls)
    return not failures


def print_row(cells: list[str], notes: list[str]) -> None:
    print(_ROW.format(*cells, *[""] * _ROW.count("{")).rstrip(), *notes, sep="\n    ")


if __name__ == "__main__":
    main()
