"""Models from Hugging Face, for the command line."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from anyshape.errors import ArgumentError

_SAMPLES_IN_STEP = 320  # The audio samples for each position that a speech model sees.


def _load(loader: Any, name: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the configuration and the weights each have errors of their own.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        if isinstance(error, OSError) and not os.path.isdir(name):
            cause = f"no folder has that name, and the hub did not supply it. {cause}"
        raise ArgumentError(f"cannot load the model {name!r}: {cause}") from None


class HubModel:
    """A model of text, images or sound, and made-up inputs for it."""

    def __init__(self, name: str, has_head: bool = False) -> None:
        """With `has_head`, the model has the class that its checkpoint names, such as a classifier."""
        kinds = _load(transformers.AutoConfig, name).architectures if has_head else None
        kind = getattr(transformers, kinds[0], None) if kinds else None
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        model, found = _load(
            kind if is_model else transformers.AutoModel, name, dtype=torch.float32, output_loading_info=True
        )
        self.model, self.untrained = model.eval(), sorted(found["missing_keys"])
        for part in model.modules():  # A decoder may have its own copy of the configuration.
            if isinstance(part, transformers.PreTrainedModel):
                part.config.use_cache = False
        self._random = torch.Generator().manual_seed(0)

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

    def named_inputs(self, batch: int, length: int, names: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the named inputs, or by default those that the model's tokenizer or processor would give."""
        inputs, types = self.inputs(batch, length), getattr(self.model.config, "type_vocab_size", None) or 0
        if "input_ids" in inputs and (types > 1 or (types and names)):
            inputs["token_type_ids"] = torch.randint(types, inputs["input_ids"].shape, generator=self._random)
        if unknown := [name for name in names if name not in inputs]:
            raise ArgumentError(f"cannot make up the input {unknown[0]!r}", fix=f"choose among {', '.join(inputs)}")
        return {name: inputs[name] for name in names or inputs}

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


class TextEncoder:
    def __init__(self, name: str) -> None:
        self._tokenizer = _load(transformers.AutoTokenizer, name)
        self.model = _load(transformers.AutoModel, name, dtype=torch.float32).eval()
        if self._tokenizer.pad_token is None or self.model.config.is_encoder_decoder:
            raise ArgumentError(f"{name!r} is not a text encoder with a padding token")

    def tokenize(self, texts: Sequence[str]) -> Mapping[str, Any]:
        return dict(self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))
