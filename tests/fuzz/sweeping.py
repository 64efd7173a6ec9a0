"""Checks many seeds in child processes, so that a crash or a hang is a verdict like any other."""

import faulthandler
import itertools
import multiprocessing
import os
import signal
import sys
from collections import Counter

from fuzz.checking import Verdict, check
from fuzz.generating import draw_case
from fuzz.shrinking import shrink

_BATCH = 200  # Seeds for each process. Every fourth has three threads.
_MOST_CPU_SECONDS = 60


def parse_seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def in_child(work, *arguments):
    """Yields what `work` does, and then a verdict if its process died."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def send_all():
        faulthandler.disable()
        for item in work(*arguments):
            writer.send(item)

    child = context.Process(target=send_all)  # Not a daemon, which could not start one itself to shrink a crash.
    child.start()
    writer.close()
    try:
        while True:
            yield reader.recv()
    except EOFError:
        child.join()
    finally:
        child.kill()
    if child.exitcode > 0:
        sys.exit("the fuzzer itself failed")
    if child.exitcode:
        is_late = -child.exitcode in (signal.SIGPROF, signal.SIGALRM)
        yield Verdict("hang" if is_late else "crash", signal.strsignal(-child.exitcode))


def _check_in_time(case, expectations):
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    return check(case, expectations)


def _verdicts(seeds):
    return (_check_in_time(*draw_case(seed)) for seed in seeds)


def check_in_child(case, expectations):
    return list(in_child(lambda: [_check_in_time(case, expectations)]))[-1]


def _optimised_verdict(seed):
    """Unoptimised, LLVM can widen the load of a float that is selected into a vector's, which may touch a guard."""
    case, expectations = draw_case(seed)
    yield _check_in_time(case._replace(compiles_quickly=False), expectations)


def _shrunk(seed, verdict, shrinks):
    case, _ = draw_case(seed)
    if shrinks:
        case, verdict = shrink(case, verdict, check_in_child if verdict.kind in ("crash", "hang") else _check_in_time)
    yield f"# Seed {seed}, {verdict.kind}: {verdict.detail.strip()}".replace("\n", "\n# ") + f"\n{case}\n"


def sweep(seeds, shrinks, shows_excused):
    counts = Counter()
    while seeds:
        batch = list(next(itertools.groupby(seeds, lambda seed: seed // _BATCH))[1])
        os.environ["ANYSHAPE_NUM_THREADS"] = "3" if batch[0] // _BATCH % 4 == 3 else "1"
        for verdict in in_child(_verdicts, batch):
            seed, *seeds = seeds
            if verdict.kind == "crash":
                *_, verdict = in_child(_optimised_verdict, seed)
            counts[verdict.kind] += 1
            if verdict.is_failure or (shows_excused and verdict.kind != "right"):
                (report,) = in_child(_shrunk, seed, verdict, shrinks)
                died = isinstance(report, Verdict)
                print(f"# Seed {seed} died in eager or in shrinking: {report}" if died else report, flush=True)
        print(f"# Through seed {seed}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()), flush=True)
    return counts
