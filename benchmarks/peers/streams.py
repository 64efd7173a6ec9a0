"""What is measured: each stream is a model or a function, and calls of it whose shapes change."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import networks
import numpy as np
import samples
import torch
import transformers

Inputs = dict[str, np.ndarray]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PEERS = "eager", "torch.compile", "onnxruntime", "openvino"


class Stream:
    title: str
    subject: str  # Streams of one model share the peers' exports and caches.
    contenders: tuple[str, ...] = (*_PEERS, "anyshape")
    targets: dict[str, float]  # How many times as fast as the best peer each of ours is to be.
    first_call_target: float | None = None
    limit: str | None = "arithmetic"  # The peak that it is measured against: this, or "memory".
    tolerance = 1e-4
    changing_axes: dict[str, dict[int, str]]

    def calls(self) -> list[Inputs]:
        raise NotImplementedError

    def load(self) -> Any:
        raise NotImplementedError

    def bind(self, model: Any, tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        arguments = tuple(tensors.values())
        return lambda: model(*arguments)

    def example(self) -> Inputs:
        """For an export, which would fix a size of 1 and tie sizes that are equal."""
        return self.calls()[0]

    def error(self, model: Any, inputs: Inputs, result: np.ndarray) -> float:
        """Of a result, by the eager model."""
        return _relative_error(result, self.bind(model, tensors_of(inputs))().numpy())

    def bytes_moved(self, model: Any, inputs: Inputs) -> int:
        """The least that a call reads and writes, where memory is the limit."""
        return 0

    def describe(self, seconds: float) -> str:
        return f"{seconds * 1e3:.2f} ms"


def tensors_of(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(x) for name, x in inputs.items()}


def _relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1))


def _pretrained(kind: Any, name: str, dtype: torch.dtype = torch.float32) -> Any:
    model = kind.from_pretrained(name, dtype=dtype).eval().requires_grad_(False)
    for parameter in model.parameters():  # Out of the mapped file, where they are neither aligned nor counted.
        parameter.data = parameter.data.clone()
    return model


class Encoder(Stream):
    subject = "minilm"
    contenders = (*_PEERS, "onnxruntime-optimised", "anyshape")
    changing_axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}

    def load(self) -> Any:
        return _pretrained(transformers.AutoModel, ENCODER)

    def bind(self, model: Any, tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: model(**tensors).last_hidden_state

    def example(self) -> Inputs:
        return self._batch([9, 5])

    def error(self, model: Any, inputs: Inputs, result: np.ndarray) -> float:
        """At the real positions."""
        expected, is_real = self.bind(model, tensors_of(inputs))().numpy(), inputs["attention_mask"] != 0
        return _relative_error(result[is_real], expected[is_real]) if result.shape == expected.shape else np.inf

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(ENCODER)

    def _batch(self, lengths: list[int]) -> Inputs:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids, choose = np.zeros_like(mask), random.Random(str(lengths))
        for row, length in zip(ids, lengths, strict=True):
            row[:length] = samples.token_ids(self._tokenizer, length, choose)
        return {"input_ids": ids, "attention_mask": mask}


class Sentences(Encoder):
    title = "MiniLM, batch 1, 4 to 32 tokens"
    targets, first_call_target = {"anyshape": 1.35}, 1

    def calls(self) -> list[Inputs]:
        return [self._batch([length]) for length in random.Random(0).sample(range(4, 33), 29)]


class Batches(Encoder):
    title = "MiniLM, padded batches of 1 to 16, 16 to 128 tokens, a third of them padding"
    contenders = (*Encoder.contenders, "anyshape-padding")
    targets = {"anyshape": 1.15, "anyshape-padding": 1.6}

    def calls(self) -> list[Inputs]:
        choose = random.Random(0)
        shapes = list(zip([8, 1, 16, 3, 12, 5, 14, 10], [64, 112, 128, 96, 16, 33, 49, 81], strict=True))
        while True:
            rows = [[most, *(choose.randint(most // 4, most) for _ in range(size - 1))] for size, most in shapes]
            if abs(sum(map(sum, rows)) / sum(size * most for size, most in shapes) - 2 / 3) < 0.002:
                return list(map(self._batch, rows))


class Images(Stream):
    title, subject = "ResNet-50, batch 1 to 2, sides 96 to 256", "resnet-50"
    targets, first_call_target = {"anyshape": 1.25}, 2
    changing_axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}

    def calls(self) -> list[Inputs]:
        shapes = (2, 160, 192), (1, 224, 224), (1, 96, 128), (2, 131, 96), (1, 256, 200), (2, 112, 256), (1, 177, 145)
        return [{"pixel_values": samples.photographs(*shape, random.Random(str(shape)))} for shape in shapes]

    def load(self) -> Any:
        return _pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50")

    def bind(self, model: Any, tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: model(**tensors).logits


class InIntegers(Stream):
    """The peers are int8 engines. Any result that is still like eager's passes, and the table gives its error."""

    tolerance, first_call_target, limit = 0.5, None, None


class IntegerSentences(InIntegers, Sentences):
    title, targets = f"{Sentences.title}, int8", {"anyshape-int8": 1.4}
    contenders = "eager", "onnxruntime-int8", "ctranslate2-int8", *targets


class IntegerBatches(InIntegers, Batches):
    title, targets = f"{Batches.title}, int8", {"anyshape-int8": 1.1, "anyshape-int8-padding": 1.7}
    contenders = "eager", "onnxruntime-int8", "ctranslate2-int8", *targets


class WideIntegerBatches(Batches):
    title, targets = f"{Batches.title}, int16 beside float32", {"anyshape-int16": 1.35}
    contenders, tolerance, limit = ("eager", "anyshape", *targets), 0.01, None


class IntegerImages(InIntegers, Images):
    title, targets = f"{Images.title}, int8", {"anyshape-int8": 1}
    contenders = "eager", "openvino-int8", *targets

    def calibration(self) -> list[Inputs]:
        return [{"pixel_values": samples.photographs(1, 224, 224, random.Random(seed))} for seed in range(32)]


class MobileImages(Images):
    title, subject = "MobileNetV3, batch 1 to 2, sides 96 to 256", "mobilenet-v3"
    targets, first_call_target, bind = {"anyshape": 1.15}, None, Stream.bind

    def load(self) -> Any:
        torch.manual_seed(0)
        return networks.with_statistics(networks.mobilenet_v3()).requires_grad_(False)


class Denoising(Stream):
    title, subject = "A diffusion UNet, batch 1 to 2, sides 32 to 64", "unet"
    targets = {"anyshape": 1.2}
    changing_axes = {"sample": {0: "batch", 2: "height", 3: "width"}, "step": {0: "batch"}}

    def calls(self) -> list[Inputs]:
        shapes, numbers = [(2, 32, 48), (1, 64, 64), (1, 32, 32), (2, 40, 36), (1, 56, 44)], np.random.default_rng(0)
        return [
            {
                "sample": numbers.standard_normal((batch, 3, *sides), np.float32),
                "step": numbers.integers(0, 100, batch).astype(np.float32),
            }
            for batch, *sides in shapes
        ]

    def load(self) -> Any:
        torch.manual_seed(0)
        return networks.DiffusionUNet().eval().requires_grad_(False)


def _chain(gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = torch.nn.functional.silu(gate) * up
    return torch.softmax(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight, -1)


class Chain(Stream):
    title, subject = "SiLU gate, RMS norm and softmax in a chain, up to 2048x2048", "chain"
    targets, limit = {"anyshape": 2}, "memory"
    changing_axes = {"gate": {0: "rows", 1: "width"}, "up": {0: "rows", 1: "width"}, "weight": {0: "width"}}

    def calls(self) -> list[Inputs]:
        choose, normal = random.Random(0), np.random.default_rng(0).standard_normal
        shapes = [*((choose.randint(64, 2048), choose.randint(64, 2048)) for _ in range(11)), (2048, 2048)]
        sizes = ({"gate": shape, "up": shape, "weight": shape[1:]} for shape in shapes)
        return [{name: normal(shape, np.float32) for name, shape in own.items()} for own in sizes]

    def load(self) -> Any:
        return _chain

    def bytes_moved(self, model: Any, inputs: Inputs) -> int:
        return 3 * inputs["gate"].nbytes


def _tiny(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.relu(x * y + 1)


class Tiny(Stream):
    title, subject = "relu(x * y + 1) on tensors of 2x2 to 16x16", "tiny"
    targets, limit = {"anyshape": 2}, None
    changing_axes = {name: {0: "rows", 1: "width"} for name in "xy"}

    def calls(self) -> list[Inputs]:
        shapes = [(rows, width) for rows in range(2, 17) for width in range(2, 17) if rows != width]
        normal = np.random.default_rng(0).standard_normal
        return [{name: normal(shape, np.float32) for name in "xy"} for shape in random.Random(0).sample(shapes, 200)]

    def load(self) -> Any:
        return _tiny

    def describe(self, seconds: float) -> str:
        return f"{seconds * 1e6:.2f} us"


class Generation(Stream):
    """An export would need a cache and a loop that are written for it, which is no longer the model's `generate`."""

    contenders, limit = ("eager", "anyshape"), "memory"
    _NAME, _PROMPT, _NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 64
    _TEXT = (
        "The old lighthouse stood at the end of a long stone pier, and every evening its keeper climbed the two hundred"
        " steps to the lamp. One night in November, when the wind had risen, he saw"
    )

    def __init__(self, dtype: str, target: float, tolerance: float) -> None:
        self.title = f"SmolLM2-135M generate, {self._PROMPT} tokens in and {self._NEW} out, {dtype}"
        self.subject, self._dtype = f"smollm2-{dtype}", getattr(torch, dtype)
        self.targets, self.tolerance = {"anyshape": target}, tolerance

    def calls(self) -> list[Inputs]:
        ids = np.array([transformers.AutoTokenizer.from_pretrained(self._NAME).encode(self._TEXT)[: self._PROMPT]])
        assert ids.shape == (1, self._PROMPT)
        return [{"input_ids": ids, "attention_mask": np.ones_like(ids)}]

    def load(self) -> Any:
        model = _pretrained(transformers.AutoModelForCausalLM, self._NAME, self._dtype)
        model.generation_config.eos_token_id = None
        return model

    def bind(self, model: Any, tensors: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: model.generate(**tensors, max_new_tokens=self._NEW, do_sample=False)

    def error(self, model: Any, inputs: Inputs, result: np.ndarray) -> float:
        """How far a chosen token's logit is below eager's best, as a share of their range: rounding may break a tie."""
        if result.shape != (1, self._PROMPT + self._NEW) or (result[:, : self._PROMPT] != inputs["input_ids"]).any():
            return np.inf
        logits = model(torch.tensor(result)).logits[0, self._PROMPT - 1 : -1].float().numpy()
        chosen = logits[np.arange(self._NEW), result[0, self._PROMPT :]]
        return float(np.max((logits.max(1) - chosen) / np.ptp(logits, axis=1)))

    def bytes_moved(self, model: Any, inputs: Inputs) -> int:
        return self._NEW * sum(parameter.nbytes for parameter in model.parameters())

    def describe(self, seconds: float) -> str:
        return f"{self._NEW / seconds:.1f} tokens/s"


STREAMS: dict[str, Stream] = {
    "sentences": Sentences(),
    "batches": Batches(),
    "images": Images(),
    "sentences-int8": IntegerSentences(),
    "batches-int8": IntegerBatches(),
    "batches-int16": WideIntegerBatches(),
    "images-int8": IntegerImages(),
    "mobile-images": MobileImages(),
    "denoising": Denoising(),
    "chain": Chain(),
    "tiny": Tiny(),
    "generate": Generation("float32", target=2.5, tolerance=1e-4),
    "generate-bfloat16": Generation("bfloat16", target=3, tolerance=2**-6),  # A few units in a logit's last place.
}
