"""The calls of a transformers model that generation makes, as functions of tensors and a cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.interop.generation.sampler import choose

_CACHE_NAMES = "cache", "past_key_values", "cache_params"


class ModelCalls:
    def __init__(self, model: Any) -> None:
        self.model, self.is_paired = model, bool(model.config.is_encoder_decoder)
        self.parameters = frozenset(inspect.signature(model.forward).parameters)
        names = [name for name in _CACHE_NAMES if name in self.parameters]
        if not names:
            raise UnsupportedError("it takes no cache, so each step would compute all the tokens again")
        self._cache_name, self._main_input, self._dtype = names[0], model.main_input_name, model.dtype
        self._encoder = model.get_encoder() if self.is_paired else None
        self._options = {"use_cache": True, "return_dict": True}
        self._options |= {"logits_to_keep": 1} if "logits_to_keep" in self.parameters else {}  # type: ignore[dict-item]

    def new_cache(self) -> Any:
        config = self.model.config.get_text_config(decoder=True)
        caches = [transformers.DynamicCache(config=config) for _ in range(1 + self.is_paired)]
        return transformers.EncoderDecoderCache(*caches) if self.is_paired else caches[0]

    def encode(self, source: Tensor, mask: Tensor | None) -> Tensor:
        assert self._encoder is not None
        inputs = {self._main_input: source.to(self._dtype) if source.is_floating_point() else source}
        inputs |= {} if mask is None else {"attention_mask": mask}
        return self._encoder(**inputs, return_dict=True).last_hidden_state

    def logits(
        self, cache: Any, tokens: Tensor, positions: Tensor, mask: Tensor | None, encoded: Tensor | None
    ) -> Tensor:
        """Returns those of the last position. An encoder-decoder's mask is that of the encoder's input."""
        inputs: dict[str, Any] = {self._cache_name: cache, **self._options}
        inputs |= {} if mask is None else {"attention_mask": mask}
        if self.is_paired:
            inputs |= {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}
        else:
            inputs |= {"input_ids": tokens} | ({"position_ids": positions} if "position_ids" in self.parameters else {})
        return self.model(**inputs).logits[:, -1]

    def feeding(self, is_step: bool) -> Callable[..., Tensor]:
        """A step takes one token for each row, without an axis for the length, which its program then knows to be 1."""

        def next_tokens(
            cache: Any, tokens: Tensor, positions: Tensor, mask: Tensor | None, encoded: Tensor | None,
            bias: Tensor, seen: Tensor, settings: Tensor, steps: Tensor, uniform: Tensor,
            top_k: int, candidates: int, top_rows: int, whole_rows: int,
        ) -> Tensor:  # fmt: skip
            if is_step:
                tokens, positions = tokens[:, None], positions[:, None]
            logits = self.logits(cache, tokens, positions, mask, encoded)
            return choose(logits, bias, seen, settings, steps, uniform, top_k, candidates, top_rows, whole_rows)

        return next_tokens

    @contextmanager
    def last_position_only(self) -> Iterator[None]:
        """A model that cannot be asked for the last logits alone has its head given only that position."""
        head = None if "logits_to_keep" in self.parameters else self.model.get_output_embeddings()
        handle = head.register_forward_pre_hook(_last_position) if isinstance(head, torch.nn.Linear) else None
        try:
            yield
        finally:
            if handle:
                handle.remove()


def _last_position(head: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0][:, -1:], *args[1:]) if args and args[0].ndim == 3 else args
