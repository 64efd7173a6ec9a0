"""Models from Hugging Face, for the command line."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers

from anyshape.errors import ArgumentError, UnsupportedError
from anyshape.frontends.torch.interop.pipeline import modules_of
from anyshape.frontends.torch.interop.pretrained import file_of, load_pretrained
from anyshape.frontends.torch.interop.tokenizer import load_tokenizer

_SAMPLES_IN_STEP = 320  # The audio samples for each position that a speech model sees.


class HubModel:
    """A model of text, images or sound, its tokenizer, and inputs for it."""

    def __init__(self, name: str, has_head: bool = False) -> None:
        """With `has_head`, the model has the class that its checkpoint names, such as a classifier."""
        self.name, self.has_head = name, has_head
        self._subfolder = _subfolder_of(name)
        self.tokenizer_failure: str | None = None
        self.model, self.untrained = self._load(torch.float32)
        self._random = torch.Generator().manual_seed(0)

    def _load(self, dtype: torch.dtype) -> tuple[Any, list[str]]:
        config = load_pretrained(transformers.AutoConfig, self.name, subfolder=self._subfolder)
        kind = getattr(transformers, config.architectures[0], None) if self.has_head and config.architectures else None
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        options = {"subfolder": self._subfolder, "dtype": dtype, "output_loading_info": True}
        model, found = load_pretrained(kind if is_model else transformers.AutoModel, self.name, **options)
        for part in model.modules():  # A decoder may have its own copy of the configuration.
            if isinstance(part, transformers.PreTrainedModel):
                part.config.use_cache = False
        return model.eval(), sorted(found["missing_keys"])

    def converted(self, dtype: str) -> HubModel:
        """The model is loaded again, since `to` would also narrow what transformers keeps in float32."""
        if getattr(torch, dtype) is self.model.dtype:
            return self
        other, weights = copy.copy(self), self.model.state_dict()
        other.model = self._load(getattr(torch, dtype))[0]
        other.model.load_state_dict({name: weights[name] for name in self.untrained if name in weights}, strict=False)
        return other

    def in_own_dtype(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x.to(self.model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}

    @cached_property
    def tokenizer(self) -> Any:
        """It is None for a model without one, and for one that does not load, which sets `tokenizer_failure`."""
        try:
            return load_tokenizer(self.name, self._subfolder)
        except UnsupportedError as error:
            self.tokenizer_failure = error.cause
            return None

    def inputs(self, batch: int, length: int) -> dict[str, Any]:
        """`length` counts tokens, or steps of sound. An image has the size that the model was made for."""
        config, kind = self.model.config, self.model.main_input_name
        length = min(length, getattr(config, "max_position_embeddings", None) or length)
        if kind == "input_ids":
            lengths = (length - torch.arange(batch)).clamp(min=1)
            mask = (torch.arange(length) < lengths[:, None]).long()
            inputs = {kind: self._tokens(batch, length), "attention_mask": mask}
        else:
            inputs = {kind: torch.randn(batch, *self._signal_shape(kind, length), generator=self._random)}
        if config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(self.model.forward).parameters:
            inputs["decoder_input_ids"] = self._tokens(batch, length // 2 + 1)
        return inputs

    def input_sets(self) -> list[list[str]]:
        """Returns the names that the tokenizer gives, and the same without token types if the model has none."""
        names, types = list(self.inputs(1, 1)), getattr(self.model.config, "type_vocab_size", None) or 0
        if "input_ids" not in names:
            return [names]
        if self.tokenizer is None:
            return [names + ["token_type_ids"] * (types > 1)]
        parameters = inspect.signature(self.model.forward).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        given = [name for name in self.tokenizer("a") if name in parameters or takes_any]
        names = [name for name in names if name in given or name == "decoder_input_ids"]
        if "token_type_ids" not in given:
            return [names]
        return [[*names, "token_type_ids"], *([] if "token_type_ids" in parameters else [names])]

    def named_inputs(self, batch: int, length: int, names: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the named inputs, or by default those that the model's tokenizer or processor gives."""
        names, inputs = names or self.input_sets()[0], self.inputs(batch, length)
        if "input_ids" in inputs:
            types = getattr(self.model.config, "type_vocab_size", None) or 1
            inputs["token_type_ids"] = torch.randint(types, inputs["input_ids"].shape, generator=self._random)
        if unknown := [name for name in names if name not in inputs]:
            raise ArgumentError(f"cannot make up the input {unknown[0]!r}", fix=f"choose among {', '.join(inputs)}")
        return {name: inputs[name] for name in names}

    def text_inputs(self, texts: Sequence[str], names: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Returns a call for each text, or none without a tokenizer that fits the model. A decoder repeats the text."""
        if self.model.main_input_name != "input_ids" or self.tokenizer is None:
            return []
        config, names, calls = self.model.config, names or self.input_sets()[0], []
        for text in texts:
            ids = torch.tensor([self.tokenizer(text)["input_ids"]], dtype=torch.long)
            if not ids.numel() or ids.max() >= config.get_text_config().vocab_size:
                return []
            if (positions := getattr(config, "max_position_embeddings", None) or 0) > 2:
                ids = ids[:, : positions - 2]  # Some models keep two for themselves.
            start = torch.tensor([[getattr(config, "decoder_start_token_id", None) or 0]])
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
            inputs["decoder_input_ids"] = torch.cat([start, ids[:, :-1]], 1)
            calls.append({name: inputs[name] for name in names})
        return calls

    def _tokens(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(self.model.config.get_text_config().vocab_size, (batch, length), generator=self._random)

    def _signal_shape(self, kind: str, length: int) -> tuple[int, ...]:
        config = self.model.config
        if kind == "pixel_values":
            side = getattr(config, "image_size", 224)
            return getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
        if kind == "input_values":
            return ((length + 1) * _SAMPLES_IN_STEP,)
        if kind == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return config.num_mel_bins, 2 * config.max_source_positions
        raise ArgumentError(
            f"cannot make up the input {kind!r} of a {type(self.model).__name__}",
            fix="compile it in Python, and call it on inputs of your own",
        )

    @staticmethod
    def run(model: Any, inputs: Mapping[str, Any]) -> Any:
        with torch.no_grad():
            return model(**inputs)

    @property
    def generates_text(self) -> bool:
        return self.model.can_generate() and self.model.main_input_name == "input_ids"

    def choose_greedily(self) -> None:
        """Makes `generate` take the likeliest token and never stop early, whatever the checkpoint came with."""
        own = self.model.generation_config
        starts = {"bos_token_id": own.bos_token_id, "decoder_start_token_id": own.decoder_start_token_id}
        self.model.generation_config = transformers.GenerationConfig(**starts, use_cache=True)

    @staticmethod
    def generate(model: Any, prompt: torch.Tensor, tokens: int) -> torch.Tensor:
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)

    def error_of_choices(self, prompt: torch.Tensor, tokens: int, sequence: torch.Tensor) -> float:
        """Returns how far a chosen logit is below eager's best, relative to their range. Rounding may break a tie."""
        is_paired = self.model.config.is_encoder_decoder
        inputs = {"input_ids": prompt, "decoder_input_ids": sequence} if is_paired else {"input_ids": sequence}
        logits = self.run(self.model, inputs).logits[0, -tokens - 1 : -1]
        chosen, best = logits.gather(1, sequence[0, -tokens:, None])[:, 0], logits.amax(1)
        return float(((best - chosen) / (best - logits.amin(1))).max())

    @staticmethod
    @contextmanager
    def on_threads(count: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def _subfolder_of(name: str) -> str:
    """An early release of sentence-transformers kept the transformer in a folder of its own."""
    if not (modules := modules_of(name)):
        return ""
    if not str(kind := modules[0].get("type")).endswith("Transformer") and not file_of(name, "config.json"):
        raise ArgumentError(f"cannot load the model {name!r}: its pipeline starts with {kind}, which anyshape lacks")
    path = str(modules[0].get("path") or "")
    return path if path and file_of(name, "config.json", path) else ""


class TextEncoder:
    def __init__(self, name: str) -> None:
        self._tokenizer = load_pretrained(transformers.AutoTokenizer, name)
        self.model = load_pretrained(transformers.AutoModel, name, dtype=torch.float32).eval()
        if self._tokenizer.pad_token is None or self.model.config.is_encoder_decoder:
            raise ArgumentError(f"{name!r} is not a text encoder with a padding token")

    def tokenize(self, texts: Sequence[str]) -> Mapping[str, Any]:
        return dict(self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))
