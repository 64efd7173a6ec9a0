"""A text encoder on a stream of changing shapes: anyshape beside ONNX Runtime and eager PyTorch.

Each contender has its own process, so that no pool of spinning threads disturbs another, and the same number of
threads. Rounds alternate between them, and every contender's results are checked against eager.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import anyshape
from anyshape.settings import thread_count

Batch = dict[str, np.ndarray]
Runner = Callable[[Batch], Callable[[], np.ndarray]]  # Converts a batch outside the timing, and gives the call.

STREAMS = {"short": ((1, 1), (4, 32), 29), "batched": ((1, 16), (16, 128), 8)}  # Batch sizes, lengths, calls.
TOLERANCE = 1e-4


def make_stream(name: str) -> list[Batch]:
    (least, most), (shortest, longest), calls = STREAMS[name]
    choose, numbers = random.Random(0), np.random.default_rng(0)
    batches = []
    for length in choose.sample(range(shortest, longest + 1), calls):
        size = choose.randint(least, most)
        lengths = np.array([length, *(choose.randint(length // 3, length) for _ in range(size - 1))])
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        batches.append({"input_ids": numbers.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask})
    return batches


def load_model(name: str, threads: int):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()


def torch_runner(model) -> Runner:
    import torch

    def prepare(batch: Batch) -> Callable[[], np.ndarray]:
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        return lambda: model(**tensors).last_hidden_state.numpy()

    return prepare


def set_up_anyshape(model, threads: int, folder: Path) -> Runner:
    return torch_runner(anyshape.compile(model))


def set_up_onnx_runtime(model, threads: int, folder: Path) -> Runner:
    import onnxruntime
    import torch

    example = {name: torch.ones(2, 9, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(model, (), folder / "model.onnx", kwargs=example, dynamic_shapes=dict.fromkeys(example, axes))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda batch: lambda: session.run(None, batch)[0]


CONTENDERS = {
    "eager": lambda model, threads, folder: torch_runner(model),
    "ONNX Runtime": set_up_onnx_runtime,
    "anyshape": set_up_anyshape,
}


def serve(contender: str, model_name: str, threads: int, stream: list[Batch], pipe: Connection) -> None:
    """Sends the cost of getting to the first result, and all results; then one round's times for each request."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    model = load_model(model_name, threads)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        calls = list(map(CONTENDERS[contender](model, threads, Path(folder)), stream))
        calls[0]()
        pipe.send((time.perf_counter() - start, [call() for call in calls]))
        while pipe.recv():
            times = []
            for call in calls:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            pipe.send(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--stream", choices=STREAMS, default="short")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    os.environ["ANYSHAPE_CACHE_MB"] = "0"  # The first call is to include the whole compilation.
    stream, threads, processes = make_stream(options.stream), thread_count(), multiprocessing.get_context("spawn")

    pipes, servers, first_call, results = {}, [], {}, {}
    for name in CONTENDERS:
        pipes[name], theirs = processes.Pipe()
        servers.append(
            processes.Process(target=serve, args=(name, options.model, threads, stream, theirs), daemon=True)
        )
        servers[-1].start()
        theirs.close()
        first_call[name], results[name] = pipes[name].recv()
    rounds: dict[str, list[list[float]]] = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        for name, pipe in pipes.items():
            time.sleep(0.2)  # Until the last contender's threads have stopped spinning.
            pipe.send(True)
            rounds[name].append(pipe.recv())
    for pipe, server in zip(pipes.values(), servers, strict=True):
        pipe.send(False)
        server.join()

    medians = {name: np.median(times, axis=0) for name, times in rounds.items()}
    print(f"{options.model}, {options.stream} stream of {len(stream)} shapes, {threads} threads")
    print(f"{'':14}{'first call':>12}{'warm call':>12}{'x anyshape':>12}{'least':>8}{'error':>10}")
    for name, times in medians.items():
        pairs = zip(results[name], results["eager"], strict=True)
        error = np.max([np.linalg.norm(got - expected) / np.linalg.norm(expected) for got, expected in pairs])
        warm, ratios = statistics.mean(times), times / medians["anyshape"]
        ratio = warm / statistics.mean(medians["anyshape"])
        print(f"{name:14}{first_call[name]:10.2f} s{warm * 1e3:9.2f} ms{ratio:12.2f}{ratios.min():8.2f}{error:10.1e}")
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} differs from eager by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
