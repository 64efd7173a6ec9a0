"""Streams of changing shapes on a CPU: anyshape beside eager PyTorch, torch.compile, ONNX Runtime and OpenVINO.

Each contender has its own process and the same number of threads, which ANYSHAPE_NUM_THREADS sets. Rounds alternate
between them, and each one's result for every call is checked against eager. anyshape has no cache.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from pathlib import Path

from comparison import Comparison
from contenders import CONTENDERS
from depth import compare_depths
from peaks import measure_peaks
from streams import STREAMS
from table import LEGEND, print_table

from anyshape.settings import thread_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, everything = parser.add_argument, [*STREAMS, "depth"]
    add("--streams", nargs="+", choices=everything, default=everything, metavar="NAME", help=", ".join(everything))
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    add("--rounds", type=int, default=15, help="the most for a stream (default: %(default)s)")
    add("--seconds", type=float, default=25, help="after these and three rounds, a stream ends (default: %(default)s)")
    kept = Path(__file__).parents[2] / "build" / "peers"
    add("--keep", type=Path, default=kept, help="for the peers' exports and caches (default: build/peers)")
    add("--fresh", action="store_true", help="make those again, to time the peers' first calls")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("there must be at least one round")
    os.environ.update(ANYSHAPE_CACHE_MB="0", ORT_DISABLE_TELEMETRY="1")
    sys.stdout.reconfigure(line_buffering=True)

    peaks, has_failed = measure_peaks(thread_count()), False
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1] or os.uname().machine
    rates = f"{peaks['arithmetic'] / 1e9:.0f} GFLOP/s and {peaks['memory'] / 1e9:.1f} GB/s"
    print(f"{processor}, {thread_count()} threads, with peaks of {rates}\n\n{LEGEND}")
    oldest = time.time() if options.fresh else 0
    for name in options.streams:
        if name == "depth":
            has_failed |= not compare_depths()
            continue
        comparison = Comparison(name, options.keep.resolve(), oldest)
        chosen = [contender for contender in options.contenders if contender in comparison.stream.contenders]
        comparison.run(chosen, options.rounds, options.seconds)
        print_table(comparison, peaks)
        has_failed |= bool(comparison.failures)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
