"""Checks many seeds in child processes, so that a crash or a deadlock is reported like any other failure."""

import multiprocessing
import signal
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from fuzz.checking import Verdict
from fuzz.sweeping import in_child
from fuzz_python.checking import Outcome, check, shrink
from fuzz_python.generating import draw_program

_BATCH = 50  # Seeds for each process.
_MOST_SECONDS = 120


def _report(seed, program, difference):
    return f"# Seed {seed}: {difference}".replace("\n", "\n# ") + f"\n{program}\n"


def _outcomes(seeds, compiler, shrinks):
    torch.set_num_threads(1)  # This rebuilds the pool that a fork discards, which racing threads cannot do safely.
    for seed in seeds:
        signal.alarm(_MOST_SECONDS)
        program = draw_program(seed)
        try:
            outcome = check(program, compiler)
            difference = outcome.difference
            if difference and shrinks:
                program, difference = shrink(program, compiler, difference)
        except Exception:
            outcome = Outcome(difference := traceback.format_exc())
        yield outcome, difference and _report(seed, program, difference)


def _check_batch(seeds, compiler, shrinks):
    counts, reports = Counter(), []
    while seeds:
        for item in in_child(_outcomes, seeds, compiler, shrinks):
            seed, *seeds = seeds
            program = draw_program(seed)
            if isinstance(item, Verdict):
                item = Outcome(item.kind), _report(seed, program, f"{item.kind}: {item.detail}")
            outcome, report = item
            counts.update(seeds=1, differ=1 if report else 0, calls=outcome.calls, native=outcome.native_calls)
            if not program.forces_python:
                counts.update(replayable=1, replayable_calls=outcome.calls, replayable_native=outcome.native_calls)
            reports += [report] if report else []
    return counts, reports


def sweep(seeds, compiler, jobs, shrinks):
    """Prints each failure and a summary, and returns the number of failures."""
    size = min(_BATCH, -(-len(seeds) // jobs))
    batches, counts = [seeds[start : start + size] for start in range(0, len(seeds), size)], Counter()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for more, reports in pool.map(partial(_check_batch, compiler=compiler, shrinks=shrinks), batches):
            counts.update(more)
            print(*reports, f"# {counts['seeds']} seeds, {counts['differ']} differ", sep="\n", flush=True)

    def share(prefix):
        return f"{counts[prefix + 'native'] / max(counts[prefix + 'calls'], 1):.0%} of {counts[prefix + 'calls']} calls"

    print(f"# Served natively: {share('')} that returned")
    print(f"# In the {counts['replayable']} programs with nothing that forces Python to run: {share('replayable_')}")
    return counts["differ"]
