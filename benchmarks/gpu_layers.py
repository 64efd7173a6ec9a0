"""Other work on a GPU, beside eager PyTorch: float32, sizes that all change, decode steps and convolutions.

A layer is replayed from a CUDA graph, so the host's time does not count. A model's time is the wall time of a
synchronised call. Errors are relative L2, against eager in float64. The weights are random.
"""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from peers.native import require_native

import anyshape

CALLS_IN_A_GRAPH = 10


class Case(NamedTuple):
    name: str
    function: Any
    calls: dict[str, tuple[torch.Tensor, ...]]
    is_model: bool = False


def halves(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def decode_step(query: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """As in a model, the heads and their width are fixed."""
    heads, shared = query.unflatten(-1, (32, 128)).transpose(1, 2), cache.unflatten(1, (2, 8))
    return F.scaled_dot_product_attention(heads, shared[:, 0], shared[:, 1], enable_gqa=True)


class ResNet(transformers.ResNetModel):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images).pooler_output


def cases() -> Iterator[Case]:
    for dtype in torch.float16, torch.float32:
        calls = {f"{rows} rows": (halves(rows, 3072).to(dtype),) for rows in (16, 1024, 8192)}
        yield Case(f"linear 3072 to 768, {dtype}", torch.nn.Linear(3072, 768).to("cuda", dtype), calls)
    yield Case("x @ y", torch.matmul, {f"{n}x{n}": (halves(n, n), halves(n, n)) for n in (2047, 2048, 4096)})
    steps = (1, 512), (1, 4096), (1, 32768), (32, 2048)
    calls = {f"{n} x {keys} keys": (halves(n, 1, 4096), halves(n, 16, keys, 128)) for n, keys in steps}
    yield Case("one query, 32 heads over 8", decode_step, calls)
    calls = {f"{n} x 224x224": (halves(n, 3, 224, 224),) for n in (1, 32)}
    yield Case("ResNet-50", ResNet(transformers.ResNetConfig()).cuda().half().eval(), calls, is_model=True)


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def replayed_seconds(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_IN_A_GRAPH):
            call()
    return seconds(graph.replay) / CALLS_IN_A_GRAPH


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"On {torch.cuda.get_device_name()}, in microseconds.")
    print(f"{'':54}{'eager':>9}{'anyshape':>9}  their errors")
    for name, function, calls, is_model in cases():
        exact = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
        contenders, timed = (function, anyshape.compile(function)), seconds if is_model else replayed_seconds
        for label, arguments in calls.items():
            expected = exact(*(x.double() for x in arguments))
            errors = [((one(*arguments) - expected).norm() / expected.norm()).item() for one in contenders]
            times = [timed(lambda one=one, arguments=arguments: one(*arguments)) for one in contenders]
            require_native(contenders[1])
            print(f"{name:36}{label:18}{times[0] * 1e6:9.1f}{times[1] * 1e6:9.1f}  {errors[0]:.1e} {errors[1]:.1e}")
            if not errors[1] < 4 * errors[0]:
                raise SystemExit(f"{name} is less exact than eager")


if __name__ == "__main__":
    main()
