"""Training steps on streams of changing shapes: anyshape beside eager PyTorch, and for MiniLM torch.compile.

A step is the forward, the backward and a fused optimiser: AdamW for text, and SGD for images. Each contender has its
own process and the same number of threads, and rounds alternate between them. Without dropout, every contender's
losses over the first pass are checked against eager.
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
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn

import anyshape
from anyshape.settings import thread_count

sys.path.insert(0, str(Path(__file__).with_name("peers")))
from native import require_native
from networks import mobilenet_v3, resnet_18
from streams import ENCODER, Batches, Inputs, tensors_of

TOLERANCE = 1e-3  # Of a loss, as a share of eager's if that is above 1.

CONTENDERS = {
    "eager": lambda model: model,
    "torch.compile": partial(torch.compile, dynamic=True),
    "anyshape": anyshape.compile,
}


class Text:
    def __init__(self, has_dropout: bool) -> None:
        self.title = f"MiniLM with{'' if has_dropout else 'out'} dropout, padded batches of 1 to 16, 16 to 128 tokens"
        self.is_random, self.contenders = has_dropout, list(CONTENDERS)

    def stream(self) -> list[Inputs]:
        return [batch | {"labels": batch["input_ids"][:, 0] % 2} for batch in Batches().calls()]

    def load(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, dtype=torch.float32)
        for parameter in model.parameters():  # Out of the mapped file, where they are not aligned.
            parameter.data = parameter.data.clone()
        return model.train(self.is_random), torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)

    def loss(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(**batch).loss


class Images:
    is_random, contenders = False, ["eager", "anyshape"]  # torch.compile would take many minutes.

    def __init__(self, name: str, build: Callable[[], nn.Module]) -> None:
        self.title, self._build = f"{name}, batches of 4 to 16, sides 96 to 160", build

    def stream(self) -> list[Inputs]:
        shapes, numbers = [(8, 128, 128), (4, 160, 144), (16, 96, 96), (6, 113, 150)], np.random.default_rng(0)
        return [
            {
                "images": numbers.standard_normal((batch, 3, *sides), np.float32),
                "labels": numbers.integers(0, 1000, batch),
            }
            for batch, *sides in shapes
        ]

    def load(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = self._build().train()
        return model, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)

    def loss(self, model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch["images"]), batch["labels"])


CASES: dict[str, Text | Images] = {
    "minilm-dropout": Text(has_dropout=True),
    "minilm": Text(has_dropout=False),
    "resnet-18": Images("ResNet-18", resnet_18),
    "mobilenet-v3": Images("MobileNetV3", mobilenet_v3),
}


def serve(contender: str, case: Text | Images, threads: int, pipe: Connection) -> None:
    """Sends each step's time and loss, for one pass over the stream a request. In the end, its peak memory."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, optimiser = case.load()
    batches, contestant = list(map(tensors_of, case.stream())), CONTENDERS[contender](model)
    while pipe.recv():
        steps = []
        for batch in batches:
            start = time.perf_counter()
            loss = case.loss(contestant, batch)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            steps.append((time.perf_counter() - start, loss.item()))
        if contender == "anyshape":
            require_native(contestant)
        pipe.send(steps)
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def measure(case: Text | Images, options: argparse.Namespace, threads: int) -> tuple[dict, dict]:
    """For each contender: seconds and losses by round and step, and bytes."""
    processes, pipes, servers = multiprocessing.get_context("spawn"), {}, []
    rounds: dict[str, list] = {name: [] for name in case.contenders if name not in options.skip}
    for number in range(1 + options.rounds):
        for name in rounds:
            if number == 0:
                pipes[name], theirs = processes.Pipe()
                servers.append(processes.Process(target=serve, args=(name, case, threads, theirs)))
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


def report(case: Text | Images, threads: int, results: dict, peaks: dict) -> None:
    medians = {name: np.median(seconds[1:], axis=0) for name, (seconds, _) in results.items()}
    print(f"{case.title}, {threads} threads")
    print(f"{'':14}{'compiling':>12}{'warm step':>12}{'x anyshape':>12}{'least':>8}{'peak memory':>14}")
    for name, (seconds, losses) in results.items():
        warm, compiling = statistics.mean(medians[name]), seconds[0].sum() - medians[name].sum()
        ratio, least = warm / statistics.mean(medians["anyshape"]), (medians[name] / medians["anyshape"]).min()
        print(f"{name:14}{compiling:10.1f} s{warm * 1e3:9.0f} ms{ratio:12.2f}{least:8.2f}{peaks[name] / 1e6:11.0f} MB")
        expected = results["eager"][1][0]
        error = np.max(np.abs(losses[0] - expected) / np.maximum(expected, 1))
        if not case.is_random and not error <= TOLERANCE:
            raise SystemExit(f"the losses of {name} differ from eager's by {error:.1e}, which is over {TOLERANCE}")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip", action="append", default=[], choices=["torch.compile"])
    parser.add_argument("--keep", help="a folder for torch.compile's cache, which then compiles less in a later run")
    options, threads = parser.parse_args(), thread_count()
    for case in map(CASES.__getitem__, options.cases):
        with tempfile.TemporaryDirectory() as folder:  # The first pass is to include all of the compiling.
            os.environ.update(ANYSHAPE_CACHE_MB="0", TORCHINDUCTOR_CACHE_DIR=options.keep or folder)
            report(case, threads, *measure(case, options, threads))


if __name__ == "__main__":
    main()
