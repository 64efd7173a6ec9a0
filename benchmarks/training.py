"""A fine-tuning step on a stream of changing shapes: anyshape beside eager PyTorch and torch.compile.

A step is the forward, the backward and a fused AdamW. Each contender has its own process and the same number of
threads, and rounds alternate between them. Without dropout, every contender's losses are checked against eager.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch
import transformers
from peers.native import require_native
from peers.streams import ENCODER, Batches, Inputs, tensors_of

import anyshape
from anyshape.settings import thread_count

TOLERANCE = 1e-3


CONTENDERS = {
    "eager": lambda model: model,
    "torch.compile": partial(torch.compile, dynamic=True),
    "anyshape": anyshape.compile,
}


def load_model(name: str, threads: int, dropout: bool):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():  # Out of the mapped file, where they are not aligned.
        parameter.data = parameter.data.clone()
    return model.train(dropout)


def serve(contender: str, options: argparse.Namespace, threads: int, stream: list[Inputs], pipe: Connection) -> None:
    """Sends each step's time and loss, for one pass over the stream a request. In the end, its peak memory."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model = load_model(options.model, threads, options.dropout)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    batches = list(map(tensors_of, stream))
    contestant = CONTENDERS[contender](model)
    while pipe.recv():
        steps = []
        for batch in batches:
            labels, start = batch["input_ids"][:, 0] % 2, time.perf_counter()
            loss = contestant(**batch, labels=labels).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            steps.append((time.perf_counter() - start, loss.item()))
        if contender == "anyshape":
            require_native(contestant)
        pipe.send(steps)
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def measure(options: argparse.Namespace, threads: int, stream: list[Inputs]) -> tuple[dict, dict]:
    """For each contender: seconds and losses by round and step, and bytes."""
    processes, pipes, servers = multiprocessing.get_context("spawn"), {}, []
    rounds: dict[str, list] = {name: [] for name in CONTENDERS if name not in options.skip}
    for number in range(1 + options.rounds):
        for name in rounds:
            if number == 0:
                pipes[name], theirs = processes.Pipe()
                servers.append(processes.Process(target=serve, args=(name, options, threads, stream, theirs)))
                servers[-1].start()
                theirs.close()
            time.sleep(0.2)  # Until the last contender's threads have stopped spinning.
            pipes[name].send(True)
            rounds[name].append(pipes[name].recv())
    peaks = {}
    for (name, pipe), server in zip(pipes.items(), servers, strict=True):
        pipe.send(False)
        peaks[name] = pipe.recv()
        server.join()
    return {name: np.moveaxis(np.array(steps), 2, 0) for name, steps in rounds.items()}, peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ENCODER)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dropout", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--skip", action="append", default=[], choices=["torch.compile"])
    parser.add_argument("--keep", help="a folder for torch.compile's cache, which then compiles less in a later run")
    options = parser.parse_args()
    stream, threads = Batches().calls(), thread_count()
    with tempfile.TemporaryDirectory() as folder:  # The first pass is to include all of the compiling.
        os.environ.update(ANYSHAPE_CACHE_MB="0", TORCHINDUCTOR_CACHE_DIR=options.keep or folder)
        results, peaks = measure(options, threads, stream)

    medians = {name: np.median(seconds[1:], axis=0) for name, (seconds, _) in results.items()}
    print(f"{options.model}, {len(stream)} shapes, dropout {'on' if options.dropout else 'off'}, {threads} threads")
    print(f"{'':14}{'compiling':>12}{'warm step':>12}{'x anyshape':>12}{'least':>8}{'peak memory':>14}")
    for name, (seconds, losses) in results.items():
        warm, compiling = statistics.mean(medians[name]), seconds[0].sum() - medians[name].sum()
        ratio, least = warm / statistics.mean(medians["anyshape"]), (medians[name] / medians["anyshape"]).min()
        print(f"{name:14}{compiling:10.1f} s{warm * 1e3:9.0f} ms{ratio:12.2f}{least:8.2f}{peaks[name] / 1e6:11.0f} MB")
        if not options.dropout and not np.abs(losses[0] - results["eager"][1][0]).max() <= TOLERANCE:
            raise SystemExit(f"the losses of {name} differ from eager's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
