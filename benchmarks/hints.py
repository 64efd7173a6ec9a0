"""What a size hint is worth: no hint, the right one and an absurd one, beside eager PyTorch.

Every program is compiled at a tiny size, except the last column's, which has no hint and first sees the size that is
timed. Rounds alternate between the contenders, each keeps its best time, and all results are checked against eager.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import anyshape
from anyshape.settings import thread_count

Shapes = list[tuple[int, ...]]

CASES: dict[str, tuple[Callable[..., torch.Tensor], Shapes]] = {
    "softmax, 4 classes": (lambda x: x.softmax(1), [(200_000, 4)]),
    "unit vectors in 3-D": (lambda x: F.normalize(x, dim=1), [(200_000, 3)]),
    "scores for one query": (lambda x, y: x @ y, [(4000, 384), (384, 1)]),
    "norm of one long row": (lambda x: F.layer_norm(x, x.shape[1:]), [(1, 2_000_000)]),
    "mean of each column": (lambda x: x.mean(0), [(4000, 1000)]),
    "sum of squares": (lambda x: x.square().sum(), [(1_000_000, 3)]),
}
CALLS_IN_ROUND = 5
TOLERANCE = 1e-4


def compiled(function: Callable[..., torch.Tensor], first: Shapes, hints: Shapes | None = None) -> Callable:
    examples = [torch.randn(shape) for shape in first]
    for example, sizes in zip(examples, hints or (), strict=False):
        for axis, size in enumerate(sizes):
            anyshape.mark_dynamic(example, axis, hint_override=size)
    fast = anyshape.compile(function)
    fast(*examples)
    return fast


def best_times(function: Callable[..., torch.Tensor], shapes: Shapes, rounds: int) -> dict[str, float]:
    tiny = [(2,) * len(shape) for shape in shapes]
    absurd = [tuple(10**12 if size < 100 else 1 for size in shape) for shape in shapes]
    contenders = {
        "eager": function,
        "no hint": compiled(function, tiny),
        "right": compiled(function, tiny, shapes),
        "absurd": compiled(function, tiny, absurd),
        "seen first": compiled(function, shapes),
    }
    arguments = [torch.randn(shape) for shape in shapes]
    expected, best = function(*arguments), dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.02)  # Until the last contender's threads have stopped spinning.
            for _ in range(CALLS_IN_ROUND):
                start = time.perf_counter()
                result = contender(*arguments)
                best[name] = min(best[name], time.perf_counter() - start)
            if not (result - expected).norm() <= TOLERANCE * expected.norm():
                raise SystemExit(f"{name} differs from eager by more than {TOLERANCE}")
    if any(len(fast.programs) != 1 or fast.eager_calls for fast in contenders.values() if fast is not function):
        raise SystemExit("a call was not served by the program that was compiled first")
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(thread_count())
    torch.manual_seed(0)
    print(f"{thread_count()} threads. Microseconds, then the time with no hint over two of the others.")
    columns = ("eager", "no hint", "right", "absurd", "seen first", "/ right", "/ seen first")
    print(f"{'':22}" + "".join(f"{column:>13}" for column in columns))
    for name, (function, shapes) in CASES.items():
        best = best_times(function, shapes, rounds)
        times = "".join(f"{seconds * 1e6:13.0f}" for seconds in best.values())
        print(f"{name:22}{times}{best['no hint'] / best['right']:13.2f}{best['no hint'] / best['seen first']:13.2f}")


if __name__ == "__main__":
    main()
