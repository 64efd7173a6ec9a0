"""Exported files beside llama.cpp on a decoder, and beside CTranslate2 on T5 and Whisper.

Each engine has its own process and the same number of threads. Rounds alternate between them, and tokens are greedy.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import samples
import torch
import transformers
from processes import Remote

import anyshape
from anyshape.settings import thread_count
from anyshape.tasks.generation import TokenGenerator

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Our options, llama.cpp's kind, and the targets for decoding and for the prompt.
PAIRS = {
    "int8": ("--precision", "Q8_0", 1.2, 1.7),
    "int4": ("--precision", "Q4_0", 1.2, 1.5),
    "bfloat16": ("--dtype", "BF16", 1.1, 1.4),
}
_PROMPT, _SHORT, _LONG, _STEPS = 512, 32, 2000, 64
_SETTLING = 0.2  # Seconds, until the last engine's threads have stopped spinning.
_FIRST_TOKEN = """
import sys, time, anyshape
pieces = anyshape.load(sys.argv[1]).stream([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=64)
next(pieces)
print(time.time())
list(pieces)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


class Ours:
    def __init__(self, path: Path) -> None:
        self._loaded = anyshape.load(path)
        self._generator = TokenGenerator(self._loaded)

    def rates(self, prompt: list[int], steps: int) -> tuple[float, float]:
        """Returns the tokens a second of the prompt, and of the steps after it."""
        options = {"max_new_tokens": steps + 1, "min_new_tokens": steps + 1, "do_sample": False}
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in self._generator.steps([prompt], **options))
        return len(prompt) / (times[1] - times[0]), steps / (times[-1] - times[1])

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._loaded(input_ids=[ids], attention_mask=[[1] * len(ids)])["logits"][0].astype(np.float32)

    def seconds(self, inputs: np.ndarray, steps: int) -> float:
        start = time.perf_counter()
        self._loaded.generate(inputs, max_new_tokens=steps, min_new_tokens=steps)
        return time.perf_counter() - start


class LlamaCpp:
    def __init__(self, path: Path) -> None:
        self._path, self._model = path, self._open(path, n_ctx=_LONG + 2 * _STEPS)

    @staticmethod
    def _open(path: Path, **options: Any) -> Any:
        from llama_cpp import Llama

        threads = {"n_threads": thread_count(), "n_threads_batch": thread_count()}
        return Llama(str(path), flash_attn=True, verbose=False, **threads, **options)

    def _next(self, ids: list[int]) -> int:
        from llama_cpp import llama_get_logits_ith

        self._model.eval(ids)
        return int(np.ctypeslib.as_array(llama_get_logits_ith(self._model.ctx, -1), (self._model.n_vocab(),)).argmax())

    def rates(self, prompt: list[int], steps: int) -> tuple[float, float]:
        self._model.reset()
        start, token = time.perf_counter(), self._next(prompt)
        middle = time.perf_counter()
        for _ in range(steps):
            token = self._next([token])
        return len(prompt) / (middle - start), steps / (time.perf_counter() - middle)

    def logits(self, ids: list[int]) -> np.ndarray:
        (model := self._open(self._path, n_ctx=len(ids), logits_all=True)).eval(ids)
        return np.array(model.scores[: len(ids)])


class CTranslate2:
    def __init__(self, name: str, folder: Path, kind: str) -> None:
        import ctranslate2

        if not folder.exists():
            ctranslate2.converters.TransformersConverter(name).convert(str(folder))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        is_speech = transformers.AutoConfig.from_pretrained(name).model_type == "whisper"
        engine = ctranslate2.models.Whisper if is_speech else ctranslate2.Translator
        self._model = engine(str(folder), compute_type=kind, intra_threads=thread_count())

    def seconds(self, inputs: np.ndarray, steps: int) -> float:
        from ctranslate2 import StorageView

        start, tokenizer = time.perf_counter(), self._tokenizer
        if inputs.ndim == 2:
            tokens = [tokenizer.convert_ids_to_tokens(inputs[0].tolist())]
            lengths = {"min_decoding_length": steps, "max_decoding_length": steps}
            made = self._model.translate_batch(tokens, beam_size=1, **lengths)[0].hypotheses[0]
        else:  # It stops at half of its limit.
            prompt = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]]
            options = {"beam_size": 1, "max_length": 2 * steps, "suppress_tokens": [tokenizer.eos_token_id]}
            made = self._model.generate(StorageView.from_array(inputs), prompt, **options)[0].sequences_ids[0]
        assert len(made) == steps, len(made)
        return time.perf_counter() - start


def exported(name: str, kind: str, folder: Path) -> Path:
    if not (path := folder / f"{name.rpartition('/')[2]}-{kind}.anyshape").exists():
        option = PAIRS[kind][0] if kind in PAIRS else "--dtype"
        command = [Path(sys.executable).with_name("anyshape"), "export", name, option, kind, "-o", path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


def gguf_of(kind: str, folder: Path) -> Path:
    from gguf_files import quantize_gguf, write_gguf

    if not (path := folder / f"{kind}.gguf").exists():
        write_gguf(DECODER, path) if kind == "BF16" else quantize_gguf(gguf_of("BF16", folder), path, kind)
    return path


def alternating(remotes: dict[str, Remote], method: str, calls: list[tuple[Any, ...]]) -> dict[str, np.ndarray]:
    """Returns each engine's median. The first call is a warm-up."""
    results: dict[str, list[Any]] = {name: [] for name in remotes}
    for call, (name, remote) in itertools.product(calls, remotes.items()):
        time.sleep(_SETTLING)
        results[name].append(remote.ask(method, *call))
    return {name: np.median(own[1:], axis=0) for name, own in results.items()}


def compare_decoder(kinds: list[str], folder: Path, rounds: int) -> None:
    tokenizer, choose = transformers.AutoTokenizer.from_pretrained(DECODER), random.Random(0)
    texts = [samples.token_ids(tokenizer, 256, choose) for _ in range(4)]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
        exact = model(torch.tensor(texts)).logits.log_softmax(-1)
    print(f"{DECODER}: tokens a second, and the mean KL divergence from float32 on {exact.shape[:2].numel()} tokens")
    print(f"{'':16}{f'prompt of {_PROMPT}':>15}{'decoding':>10}{f'at {_LONG}':>10}{'KL':>9}{'file':>10}")
    for kind in kinds:
        _, theirs, *targets = PAIRS[kind]
        paths = {f"anyshape {kind}": exported(DECODER, kind, folder), f"llama.cpp {theirs}": gguf_of(theirs, folder)}
        with ExitStack() as stack:
            pairs = zip(paths.items(), (Ours, LlamaCpp), strict=True)
            remotes = {name: stack.enter_context(Remote(engine, path)) for (name, path), engine in pairs}
            prompt, short, long = (
                alternating(remotes, "rates", [(samples.token_ids(tokenizer, n, choose), steps) for _ in range(count)])
                for n, steps, count in ((_PROMPT, 1, rounds + 1), (_SHORT, _STEPS, rounds + 1), (_LONG, _STEPS, 3))
            )
            for name, remote in remotes.items():
                own = torch.tensor(np.stack([remote.ask("logits", ids) for ids in texts])).log_softmax(-1)
                divergence, size = (exact.exp() * (exact - own)).sum(-1).mean(), paths[name].stat().st_size / 1e6
                rates = f"{prompt[name][0]:15.0f}{short[name][1]:10.1f}{long[name][1]:10.1f}"
                print(f"{name:16}{rates}{divergence:9.4f}{size:7.1f} MB")
        ratios = [np.divide(*figures.values())[at] for figures, at in ((prompt, 0), (short, 1), (long, 1))]
        row = "{:16}{:15.2f}{:10.2f}{:10.2f}   The targets are {} and {}."
        print(row.format("  ratio", *ratios, *reversed(targets)))
    if "int8" in kinds:
        measure_start(exported(DECODER, "int8", folder))


def measure_start(path: Path) -> None:
    runs = []
    for _ in range(6):  # The first fills the cache.
        start, command = time.time(), [sys.executable, "-c", _FIRST_TOKEN, path]
        first, peak = map(float, subprocess.run(command, check=True, capture_output=True).stdout.split())
        runs.append((first - start, (peak * 1024 - path.stat().st_size) / 1e6))
    seconds, above = np.median(runs[1:], axis=0)
    print(f"int8: the first token comes {seconds:.2f} s after the start; the peak is {above:.0f} MB above the file")


def compare_pairs(folder: Path, rounds: int) -> None:
    text = samples.token_ids(transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"), 64, random.Random(0))
    sound = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    for name, inputs in ("google-t5/t5-small", np.array([text])), ("openai/whisper-tiny", sound):
        for kind in "float32", "int8":
            converted = folder / f"{name.rpartition('/')[2]}-ctranslate2"
            with Remote(Ours, exported(name, kind, folder)) as one, Remote(CTranslate2, name, converted, kind) as other:
                remotes = {"anyshape": one, "CTranslate2": other}
                ours, theirs = alternating(remotes, "seconds", [(inputs, _STEPS)] * (rounds + 1)).values()
            times = f"{ours * 1e3:.0f} ms, CTranslate2 {theirs * 1e3:.0f} ms"
            print(f"{name}, {kind}, {_STEPS} tokens out: anyshape {times}, ratio {theirs / ours:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    everything, kept = [*PAIRS, "encoder-decoders"], Path(__file__).parents[2] / "build" / "peers" / "decoding"
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, default=kept, help="for the models' files; empty it to make them again")
    options = parser.parse_args()
    options.keep.mkdir(parents=True, exist_ok=True)
    os.environ["ANYSHAPE_CACHE_DIR"] = str(options.keep / "cache")
    transformers.logging.disable_progress_bar()
    sys.stdout.reconfigure(line_buffering=True)
    if kinds := [kind for kind in options.only if kind in PAIRS]:
        compare_decoder(kinds, options.keep, options.rounds)
    if "encoder-decoders" in options.only:
        compare_pairs(options.keep, options.rounds)


if __name__ == "__main__":
    main()
