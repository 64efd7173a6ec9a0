"""The wall time of the first call of ordinary models, each in a new process with the disk cache off.

It includes tracing, compiling, prepacking and the call itself. Weights are random. Eager checks each result.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import transformers
from peers import networks
from peers.native import require_native

import anyshape

Case = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def text(kind: str, **options: object) -> Case:
    model = getattr(transformers, kind)
    return model(model.config_class(**options)), (torch.randint(1000, (2, 32)),)


def vision(kind: str) -> Case:
    return text(kind)[0], (torch.randn(1, 3, 224, 224),)


SMALL_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
CASES: dict[str, Callable[[], Case]] = {
    "bert": lambda: text("BertModel"),
    "gpt2": lambda: text("GPT2Model"),
    "llama": lambda: text("LlamaModel", num_hidden_layers=30, **SMALL_LLAMA),
    "t5-encoder": lambda: text("T5EncoderModel"),
    "vit": lambda: vision("ViTModel"),
    "swin-t": lambda: vision("SwinModel"),
    "convnext": lambda: vision("ConvNextModel"),
    "mobilenet-v3": lambda: (networks.with_statistics(networks.mobilenet_v3()), (torch.randn(1, 3, 224, 224),)),
    "unet": lambda: (networks.DiffusionUNet(), (torch.randn(1, 3, 32, 32), torch.tensor([500.0]))),
}


@torch.no_grad()
def measure(name: str) -> None:
    torch.manual_seed(0)
    model, arguments = CASES[name]()
    model.eval()
    wall, cpu = time.perf_counter(), time.process_time()
    result = (fast := anyshape.compile(model))(*arguments)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    require_native(fast)
    torch.testing.assert_close(result[0], model(*arguments)[0], rtol=1e-3, atol=1e-3)
    print(f"{name:16}{wall:8.2f} s{cpu:8.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of: {', '.join(CASES)}")
    parser.add_argument("--here", choices=CASES, help="measure this model in this process")
    options = parser.parse_args()
    if unknown := set(options.models) - CASES.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    os.environ["ANYSHAPE_CACHE_MB"] = "0"
    if options.here:
        return measure(options.here)
    print(f"{'first call':16}{'wall':>10}{'CPU':>10}", flush=True)
    for name in options.models or CASES:
        subprocess.run([sys.executable, __file__, "--here", name], check=True)


if __name__ == "__main__":
    main()
