"""BERT-base in float16 on a GPU, on a stream of changing shapes: anyshape beside eager PyTorch and its compilers.

Each contender has its own process and empty caches. anyshape sets up alone, and then again from its cache; the peers
set up side by side, to save time. They are timed one at a time, as wall time of a synchronised call, and each result
is checked against eager in float32. The weights are random.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from peers.native import require_native

import anyshape

OURS = ("anyshape", "anyshape, cached")
PEERS = ("eager", "torch.compile", "torch.compile, CUDA graphs", "AOTInductor")
LARGE = (32, 256)
TOLERANCE = 5e-3
ROUNDS = 15


class Timings(NamedTuple):
    new: list[float]  # Of the first call at each shape.
    warm: list[float]  # The median at each shape.
    large: float
    error: float


def shapes() -> list[tuple[int, int]]:
    choose = random.Random(0)
    return [(choose.randint(1, 8), length) for length in choose.sample(range(8, 129), 40)]


def batch_of(shape: tuple[int, int]) -> tuple[Any, Any]:
    import torch

    count, length = shape
    lengths = torch.randint(length // 3, length, (count, 1))
    mask = (torch.arange(length) < lengths).long()
    return (torch.randint(1000, 20000, shape) * mask).cuda(), mask.cuda()


def encoder() -> Any:
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            with torch.device("cuda"):
                self.bert = transformers.BertModel(transformers.BertConfig())

        def forward(self, ids: Any, mask: Any) -> Any:
            output = self.bert(input_ids=ids, attention_mask=mask)
            return output.last_hidden_state, output.pooler_output

    return Encoder().half().eval()


def set_up(name: str, model: Any, example: tuple[Any, Any]) -> Callable[..., Any]:
    import torch

    if name in OURS:
        return anyshape.compile(model)
    if name == "AOTInductor":
        sizes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
        exported = torch.export.export(model, example, dynamic_shapes=(sizes, sizes))
        return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(exported))
    if name == "eager":
        return model
    fast = torch.compile(model, dynamic=True, mode="reduce-overhead" if "graphs" in name else None)
    fast(*batch_of((1, 7)))  # It compiles again for a batch of one.
    return fast


def serve(name: str, folder: str, connection: Connection) -> None:
    for variable in "ANYSHAPE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        os.environ[variable] = os.path.join(folder, OURS[0] if name in OURS else str(PEERS.index(name)), variable)
    warnings.simplefilter("ignore")
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, which slows every peer.
    model, example = encoder(), batch_of((3, 7))
    stream, large = list(map(batch_of, shapes())), batch_of(LARGE)

    def timed(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    connection.send("ready")
    connection.recv()
    start = time.perf_counter()
    fast = set_up(name, model, example)
    timed(lambda: fast(*example))
    connection.send(time.perf_counter() - start)
    connection.recv()
    rounds = [[timed(lambda batch=batch: fast(*batch)) for batch in stream] for _ in range(ROUNDS)]
    on_large = statistics.median(timed(lambda: fast(*large)) for _ in range(2 * ROUNDS))
    exact, errors = copy.deepcopy(model).float(), []
    for batch in *stream[:4], large:
        actual, expected = fast(*batch)[0].float(), exact(*batch)[0]
        errors.append(((actual - expected).norm() / expected.norm()).item())
    if name in OURS:
        require_native(fast)
    warm = [statistics.median(times) for times in zip(*rounds[3:], strict=True)]
    connection.send((torch.cuda.get_device_name(), Timings(rounds[0], warm, on_large, max(errors))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    peers, context = parser.parse_args().peers, multiprocessing.get_context("spawn")
    connections: dict[str, Connection] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in *OURS, *peers:
            connections[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, folder, theirs)).start()
            theirs.close()
        for connection in connections.values():
            connection.recv()
        set_ups: dict[str, float] = {}
        for group in [OURS[0]], [OURS[1]], peers:
            for name in group:
                connections[name].send("set up")
            for name in group:
                try:
                    set_ups[name] = connections[name].recv()
                except EOFError:
                    print(f"{name} failed to set up")
        print(f"{'':28}{'set-up':>9}{'new shape':>12}{'slowest':>10}{'warm':>10}{'slowest':>10}{'32x256':>10}  error")
        for name, seconds in set_ups.items():
            connections[name].send("measure")
            card, found = connections[name].recv()
            times = [summary(column) for column in found[:2] for summary in (statistics.median, max)] + [found.large]
            print(f"{name:28}{seconds:7.1f} s  {''.join(f'{1e3 * x:7.2f} ms' for x in times)}  {found.error:.1e}")
            if not found.error < TOLERANCE:
                raise SystemExit(f"{name} differs from eager")
    print(f"On {card}. New shape and warm are medians over {len(shapes())} shapes.")
    if set_ups.keys() != connections.keys():
        raise SystemExit("not every contender was measured")


if __name__ == "__main__":
    main()
