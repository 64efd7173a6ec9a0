"""Runs PyTorch's own operator samples, on the CPU, through `anyshape.compile`.

It fails if an entry gives a wrong answer or crashes. Outcomes are kept in build/, each replacing that entry's last.
"""

import argparse
import json
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from judging import RIGHT, VERDICTS, Outcome, entries, judge_entry
from tabulating import write_table

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "operators.md"
DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool")
SECONDS_PER_ENTRY = 1800


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="entries, such as 'linalg.*' (default: all)")
    parser.add_argument("--samples", type=int, help="the most samples of each entry, spread evenly (default: all)")
    parser.add_argument("--last", nargs="+", choices=VERDICTS, help="only entries whose last verdict was one of these")
    parser.add_argument("--resume", action="store_true", help="only entries that have no outcome yet")
    parser.add_argument("--constants", action="store_true", help="pass only tensors, and close over other arguments")
    parser.add_argument("--gradients", action="store_true", help="also compare what a backward gives")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--outcomes", type=Path, help="where they are kept (default: a file in build/)")
    parser.add_argument("--table", action="store_true", help="then rewrite the table in docs/operators.md")
    options = parser.parse_args()
    if options.table and (options.dtype != "float32" or options.gradients):
        parser.error("the table is for float32, without gradients")
    kind = options.dtype + "-backward" * options.gradients
    options.outcomes = options.outcomes or ROOT / "build" / f"conformance-{kind}.json"
    options.dtype = getattr(torch, options.dtype)
    if options.samples is not None and options.samples < 1:
        parser.error("--samples must be at least 1")
    for pattern in options.names:
        if not any(fnmatchcase(name, pattern) for name in entries(options.dtype)):
            parser.error(f"no entry is named {pattern}")
    return options


def work(names: list[str], options: argparse.Namespace, results: Connection) -> None:
    torch.set_num_threads(1)
    table = entries(options.dtype)
    for name in names:
        results.send(judge_entry(table[name], options.dtype, options.samples, options.constants, options.gradients))


def judged(names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Outcome]]:
    """In a forked process, which is replaced if an entry kills it or hangs."""
    context, waiting = multiprocessing.get_context("fork"), list(names)
    while waiting:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(list(waiting), options, sender), daemon=True)
        worker.start()
        sender.close()
        try:
            while waiting and receiver.poll(SECONDS_PER_ENTRY):
                outcome = receiver.recv()
                yield waiting.pop(0), outcome
            cause = f"no answer in {SECONDS_PER_ENTRY} s"
        except EOFError:
            worker.join()
            cause = f"the process ended with status {worker.exitcode}"
        worker.kill()
        if waiting:
            yield waiting.pop(0), Outcome("crashed", cause)


def summary(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    samples, right = sum(outcome.samples for outcome in outcomes.values()), sum(counts[verdict] for verdict in RIGHT)
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    return f"{len(outcomes)} entries, {samples} samples: {right} right; {parts}"


def main() -> int:
    options = parse_options()
    stored = json.loads(options.outcomes.read_text()) if options.outcomes.exists() else {}
    known = {name: Outcome(**stored[name]) for name in entries(options.dtype) if name in stored}
    names = [name for name in entries(options.dtype) if any(fnmatchcase(name, pattern) for pattern in options.names)]
    if options.last:
        names = [name for name in names if name in known and known[name].verdict in options.last]
    if options.resume:
        names = [name for name in names if name not in known]
    options.outcomes.parent.mkdir(parents=True, exist_ok=True)
    for name, outcome in judged(names, options):
        known[name] = outcome
        partial = options.outcomes.with_suffix(".partial")
        partial.write_text(json.dumps({name: asdict(outcome) for name, outcome in known.items()}, indent=1))
        partial.replace(options.outcomes)
        if outcome.verdict != "native":
            print(f"{outcome.verdict:10} {name}: {outcome.detail}", flush=True)
    print(f"This run: {summary({name: known[name] for name in names})}")
    if len(known) > len(names):
        print(f"With earlier runs: {summary(known)}")
    if options.table:
        if missing := entries(options.dtype).keys() - known.keys():
            sys.exit(f"the table needs every entry, and {len(missing)} have not run: add --resume")
        write_table(PAGE, known)
    return any(known[name].verdict in ("wrong", "crashed") for name in names)


if __name__ == "__main__":
    sys.exit(main())
