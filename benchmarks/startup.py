"""An exported encoder: from the start of a process to its first embedding, its memory, and its speed once loaded.

The process is examples/embed.py, so the time includes Python, the imports, the tokenizer and one sentence. Cold means
an empty cache of machine code; the files are in the system's page cache, and Python's bytecode is compiled, as it is
after an install. Memory is the peak resident set, which needs Linux.
"""

from __future__ import annotations

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers.native import require_native

import anyshape
from anyshape.archive import ContainerFile
from anyshape.cli.export import run_export
from anyshape.frontends.torch.interop.hub import HubModel
from anyshape.settings import thread_count

EXAMPLE = Path(__file__).parents[1] / "examples" / "embed.py"
# A child's own `ru_maxrss` starts from its parent's.
CHILD = """
import sys
del sys.argv[0]
exec(compile(open(sys.argv[0]).read(), sys.argv[0], "exec"))
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")), end="", flush=True)
"""
SHAPES = (1, 1), (1, 16), (4, 64), (16, 512)


def first_embedding(file: Path, cache: Path) -> tuple[float, float]:
    """Seconds and bytes."""
    command = [sys.executable, "-c", CHILD, EXAMPLE, file, "How do I reset my password?"]
    environment = os.environ | {"ANYSHAPE_CACHE_DIR": str(cache), "ANYSHAPE_CACHE_MB": ""}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        peak = next(line for line in child.stdout if line.startswith("VmHWM"))
        return time.perf_counter() - start, int(peak.split()[1]) * 1024


def compare_speeds(name: str, file: Path, rounds: int) -> None:
    hub, loaded = HubModel(name, has_head=True), anyshape.load(file)
    fast = anyshape.compile(hub.model)
    print(f"{'shape':14}{'compiled':>12}{'loaded':>12}{'ratio':>8}")
    for shape in SHAPES:
        inputs, times = hub.named_inputs(*shape), []
        for _ in range(1 + rounds * max(1, 512 // (shape[0] * shape[1]))):
            for function in fast, loaded:
                start = time.perf_counter()
                hub.run(function, inputs)
                times.append(time.perf_counter() - start)
        require_native(fast)
        compiled, from_file = np.median(np.reshape(times, (-1, 2))[1:], axis=0) * 1e3
        print(f"{'{}x{}'.format(*shape):14}{compiled:9.2f} ms{from_file:9.2f} ms{from_file / compiled:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ["ANYSHAPE_CACHE_MB"] = "0"
    compileall.compile_dir(Path(anyshape.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), {"cold cache": [], "warm cache": []}
        run_export(options.model, file := folder / "model.anyshape")
        weights = sum(x.nbytes for x in ContainerFile(file).read().tensors.values())
        for number in range(options.rounds):
            for own in runs.values():
                time.sleep(0.2)  # Until this process's threads have stopped spinning.
                own.append(first_embedding(file, folder / f"cache{number}"))

        print(f"\n{options.model}, {weights / 1e6:.1f} MB of weights, {thread_count()} threads")
        print(f"{'':14}{'median':>10}{'least':>10}{'most':>10}{'peak above the weights':>26}")
        for title, own in runs.items():
            seconds, peaks = zip(*own, strict=True)
            times = "".join(f"{pick(seconds):8.2f} s" for pick in (statistics.median, min, max))
            print(f"{title:14}{times}{(max(peaks) - weights) / 1e6:23.0f} MB")
        compare_speeds(options.model, file, options.rounds)


if __name__ == "__main__":
    main()
