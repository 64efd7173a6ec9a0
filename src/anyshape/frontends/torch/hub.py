"""Text encoders from Hugging Face, for the command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

from anyshape.errors import ArgumentError
from anyshape.tensor import Array


class TextEncoder:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot load the model {name!r}: {str(error).splitlines()[0]}") from None
        if self._tokenizer.pad_token is None or self.model.config.is_encoder_decoder:
            raise ArgumentError(f"{name!r} is not a text encoder with a padding token")

    def tokenize(self, texts: Sequence[str]) -> Mapping[str, Any]:
        return dict(self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))

    @staticmethod
    def hidden_states(model: Any, batch: Mapping[str, Any]) -> Array:
        with torch.no_grad():
            return model(**batch).last_hidden_state.numpy()
