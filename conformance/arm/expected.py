"""The host's half of `make arm`: each case writes saved files, and the results that eager PyTorch gives."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

import anyshape
from anyshape.archive import write_container
from anyshape.frontends.torch.interop.generation import export_generation

FROZEN = Path(__file__).parents[2] / "tests/archive/frozen"
CASES = []
case = CASES.append


def write_calls(path, function, calls, tolerance=None):
    """Writes what `checks.saved_files` reads: each call's arguments by name, and its results by position.

    A tolerance bounds the relative L2 error of each result. Without one, each element must be close for its dtype.
    """
    tensors = {}
    for number, arguments in enumerate(calls):
        for key, value in [*arguments.items(), *enumerate(function(**arguments))]:
            tensors[f"{number}.{key}"] = value.clone(memory_format=torch.contiguous_format)
    metadata = {} if tolerance is None else {"tolerance": str(tolerance)}
    safetensors.torch.save_file(tensors, path.with_suffix(".calls"), {"format": "pt", **metadata})


def write(path, function, calls, tolerance=None, **options):
    """Saves a function that returns a list of tensors, with its calls."""
    (fast := anyshape.compile(function, strict=True, **options))(**calls[0])
    anyshape.save(fast, path.with_suffix(".anyshape"))
    write_calls(path, function, calls, tolerance)


@case
def frozen_files(folder):
    for calls in FROZEN.glob("*.calls"):
        for path in calls, calls.with_suffix(".anyshape"):
            shutil.copy(path, folder / f"frozen_{path.name}")


@case
def products_of_each_float(folder):
    for name, tolerance in ("float64", 1e-12), ("float32", 1e-6), ("float16", 1e-3), ("bfloat16", 1e-2):
        layer = nn.Linear(72, 50, dtype=(dtype := getattr(torch, name)))
        calls = [{"x": torch.randn(rows, 72, dtype=dtype)} for rows in (37, 1, 3, 130)]
        write(folder / name, lambda x, layer=layer: [functional.gelu(layer(x)), x @ x.T], calls, tolerance)


@case
def encoder(folder):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "vocab_size": 100}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).eval()
    masks = [torch.arange(n) < torch.randint(1, n + 1, (batch, 1)) for batch, n in ((2, 9), (1, 1), (3, 70))]
    calls = [{"ids": torch.randint(100, mask.shape), "mask": mask} for mask in masks]
    write(folder / "encoder", lambda ids, mask: [model(ids, mask).last_hidden_state], calls, 1e-5)


@case
def convolutions(folder):
    layers = nn.Conv2d(3, 32, 5, 2), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32)
    model = nn.Sequential(*layers, nn.MaxPool2d(2))
    calls = [{"x": torch.randn(shape)} for shape in ((2, 3, 21, 17), (1, 3, 40, 45))]
    write(folder / "convolutions", lambda x: [model(x)], calls, 1e-5)


@case
def each_precision(folder):
    table, first, second, image = nn.Embedding(2800, 96), nn.Linear(96, 144), nn.Linear(144, 50), nn.Conv2d(17, 40, 3)
    calls = [{"ids": torch.randint(2800, (n,)), "x": torch.randn(1, 17, n % 7 + 3, 9)} for n in (37, 1, 2, 130)]
    for precision, tolerance in ("int16", 1e-3), ("int8", 0.03), ("int4", 0.2):
        path = folder / precision
        write(path, lambda ids, x: [second(first(table(ids)).relu()), image(x)], calls, tolerance, precision=precision)


@case
def generation(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=99, initializer_range=0.3, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (2, 7))
    tokens = model.generate(prompt, max_new_tokens=12, min_new_tokens=12, pad_token_id=0)
    write_container(folder / "decoder.anyshape", export_generation(model, [{"input_ids": prompt, "use_cache": False}]))
    np.save(folder / "decoder.npy", tokens.numpy())


def write_all(folder):
    for function in CASES:
        torch.manual_seed(0)
        with torch.no_grad():
            function(folder)
