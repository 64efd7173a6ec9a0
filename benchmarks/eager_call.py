"""The cost of a whole eager call on small tensors, against PyTorch's.

    python benchmarks/eager_call.py

The two libraries alternate, so that a busy machine slows both. The exit status is 1 if `a + b` is over its limit.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from types import ModuleType

import torch

import anyshape

LIMIT = 3.0  # For the first statement.
STATEMENTS = ("a + b", "a + row", "a * 2.0", "n + n", "a.exp()", "a < b", "a += b", "a @ b", "a.sum()", "a[1]", "w * b")
ROUNDS, CALLS = 31, 1000


def timer(library: ModuleType, statement: str) -> timeit.Timer:
    setup = "a, b, row, n, w = lib.ones(4, 4), lib.ones(4, 4), lib.ones(4), lib.arange(4), lib.ones(4, 4)"
    return timeit.Timer(statement, f"{setup}; w.requires_grad_()", globals={"lib": library})


def compare(statement: str) -> tuple[float, float, float]:
    """Medians over the rounds: our microseconds a call, PyTorch's, and the ratio."""
    timers = timer(anyshape, statement), timer(torch, statement)
    rounds = [[one.timeit(CALLS) / CALLS * 1e6 for one in timers] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return ours, theirs, statistics.median(ours / theirs for ours, theirs in rounds)


def main() -> int:
    print(f"{'':10}{'anyshape':>11}{'PyTorch':>11}{'ratio':>7}")
    ratios = []
    for statement in STATEMENTS:
        ours, theirs, ratio = compare(statement)
        print(f"{statement:10}{ours:8.2f} µs{theirs:8.2f} µs{ratio:7.2f}")
        ratios.append(ratio)
    return int(ratios[0] > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
