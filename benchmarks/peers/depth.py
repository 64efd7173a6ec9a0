"""The cost of a compilation, for an encoder with more and more layers."""

from __future__ import annotations

import time

import memory
import torch
import transformers
from native import require_native
from processes import Remote
from streams import ENCODER, STREAMS, tensors_of

import anyshape


class _Compilation:
    def measure(self, layers: int) -> tuple[float, int, float]:
        """Seconds, peak bytes besides the weights and their packed copy, and the error."""
        torch.manual_seed(0)
        config, stream = transformers.AutoConfig.from_pretrained(ENCODER, num_hidden_layers=layers), STREAMS["batches"]
        model, inputs = transformers.AutoModel.from_config(config).eval(), stream.example()
        before, start = memory.restart_peak(), time.perf_counter()
        result = stream.bind(fast := anyshape.compile(model), tensors_of(inputs))()
        seconds, used = time.perf_counter() - start, memory.peak() - before - memory.weight_bytes(model)[1]
        require_native(fast)
        return seconds, used, stream.error(model, inputs, result.numpy())


def compare_depths() -> bool:
    """Whether the results matched eager."""
    print("\ndepth: MiniLM's first call, and its peak memory besides the weights and their packed copy")
    print(f"{'layers':>8}{'first call':>13}{'memory':>11}{'error':>10}")
    rows = []
    for layers in 6, 60:
        with Remote(_Compilation) as remote:
            seconds, used, error = remote.ask("measure", layers)
        rows.append((seconds, used, error))
        print(f"{layers:8}{seconds:11.2f} s{used / 1e6:8.0f} MB{error:10.1e}")
    (seconds, used, _), (deep_seconds, deep_used, _) = rows
    print(f"Ten times the layers take {deep_seconds / seconds:.1f} times the time, {deep_used / used:.1f} the memory")
    return all(error <= STREAMS["batches"].tolerance for *_, error in rows)
