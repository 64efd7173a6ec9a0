"""A sentence-transformers pipeline, as one more function of a model's file: tokens in, and embeddings or scores out."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.interop.pooling import POOLING_MODES, pooled
from anyshape.frontends.torch.interop.pretrained import first_line, json_of
from anyshape.frontends.torch.interop.tokenizer import length_limit, tokenizer_attachments
from anyshape.tasks.text.settings import (
    EMBEDDING,
    PROMPT_LENGTH,
    RERANKING,
    ChatSettings,
    PipelineSettings,
    as_attachment,
)
from anyshape.tensor import Array

_OLDEST = 6, 3  # Earlier releases of sentence-transformers prepare some inputs differently.
_CLASSES = {EMBEDDING: "SentenceTransformer", RERANKING: "CrossEncoder"}
# These treat each text by itself, whatever its batch and its padding, and so can be traced as they are.
_AFTER_THE_MODEL = "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "WeightedLayerPooling", "LogitScore"
_SETTINGS_THAT_WE_LACK = "query_length", "document_length", "query_expansion"
_NOT_VARIABLES = {"padding", "truncation", "max_length", "restore_suffix", "chat_template", "continue_final_message"}


def modules_of(name: str) -> list[dict[str, Any]]:
    """Returns the entries of the model's `modules.json`, or none."""
    modules = json_of(name, "modules.json")
    return modules if isinstance(modules, list) and all(isinstance(one, dict) for one in modules) else []


def task_of(name: str, model: Any) -> str | None:
    """A classifier of texts is a cross-encoder even if it was not saved as one."""
    if not modules_of(name):
        is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        return RERANKING if is_classifier and model.main_input_name == "input_ids" else None
    kind = (json_of(name, "config_sentence_transformers.json") or {}).get("model_type", _CLASSES[EMBEDDING])
    if kind not in _CLASSES.values():
        raise UnsupportedError(f"it is a {kind}, and anyshape has only {' and '.join(_CLASSES.values())}")
    return next(task for task, own in _CLASSES.items() if own == kind)


class Pipeline:
    def __init__(self, name: str, task: str, dtype: str = "float32") -> None:
        """Only the transformer takes the dtype. Pooling and all that follows it stay in float32."""
        for at, entry in enumerate(modules_of(name)):
            library, _, kind = str(entry.get("type")).rpartition(".")
            is_known = kind in _AFTER_THE_MODEL if at else kind == "Transformer"
            if not is_known or library.partition(".")[0] != "sentence_transformers":
                raise UnsupportedError(f"its pipeline has the module {entry.get('type')}, which anyshape lacks")
        self.task, self.original = task, _load(name, task, dtype)
        self._first, *self._rest = self.original
        self.tokenizer = self._first.tokenizer
        self._require_plain_text()
        self._chat = self._chat_settings()
        for module in self._rest:
            module.float()
        pools = [module for module in self._rest if type(module).__name__ == "Pooling"]
        if unknown := [mode for module in pools for mode in _modes(module) if mode not in POOLING_MODES]:
            raise UnsupportedError(f"it pools by {unknown[0]}, which anyshape lacks")
        self._includes_prompt = bool(self._chat) or all(module.include_prompt for module in pools)
        self._activation = self.original.activation_fn if task == RERANKING else None

    def _require_plain_text(self) -> None:
        first = self._first
        if lacking := [name for name in _SETTINGS_THAT_WE_LACK if getattr(first, name, None)]:
            raise UnsupportedError(f"its pipeline sets {lacking[0]}, which anyshape lacks")
        if "text" not in first.modality_config or first.processor is not self.tokenizer:
            raise UnsupportedError(f"its pipeline needs a {type(first.processor).__name__}, and not only a tokenizer")
        if "attention_mask" not in self.tokenizer("a"):
            raise UnsupportedError("its tokenizer gives no attention_mask, so its results depend on the padding")

    def _chat_settings(self) -> ChatSettings | None:
        groups = {name: group for name, group in self._first.processing_kwargs.items() if group}
        variables = groups.pop("chat_template", {})
        if lacking := [*groups, *(_NOT_VARIABLES & variables.keys())]:
            raise UnsupportedError(f"its pipeline sets `{lacking[0]}` in processing_kwargs, which anyshape lacks")
        if "message" not in self._first.modality_config:
            return None
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            raise UnsupportedError("its tokenizer asks for sanitize_control_tokens, which anyshape lacks")
        return ChatSettings(self._first.input_formatter.message_format, variables, length_limit(self.tokenizer))

    def attachments(self, texts: Sequence[str]) -> dict[str, str]:
        """The tokenizer is checked on the texts."""
        original, labels = self.original, []
        if self.task == RERANKING:
            names = getattr(original.config, "id2label", None) or {}
            names = names if len(names) == original.num_labels else {}
            labels = [str(names.get(at, f"LABEL_{at}")) for at in range(original.num_labels)]
        width = getattr(original, "truncate_dim", None)
        prompts = original.prompts, original.default_prompt_name, self._includes_prompt
        settings = PipelineSettings(*prompts, width, labels, self._chat)
        changed = {"max_length": None} if self._chat else {}  # A conversation is cut short after it is tokenized.
        return tokenizer_attachments(self.tokenizer, texts, **changed) | {self.task: as_attachment(settings)}

    def expected(self, inputs: Sequence[Any], **options: Any) -> Array:
        """Returns what sentence-transformers itself gives."""
        method = self.original.encode if self.task == EMBEDDING else self.original.predict
        return method(list(inputs), show_progress_bar=False, **options)

    def inputs(self, texts: Sequence[Any]) -> dict[str, Any]:
        """Returns arguments with which to trace `forward`."""
        named = dict(self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))
        return named if self._includes_prompt else named | {PROMPT_LENGTH: torch.tensor(1)}

    def share_weights_with(self, model: torch.nn.Module) -> None:
        """Both were loaded from one checkpoint, and a file holds each piece of memory once."""
        alike = defaultdict(list)
        for x in (*model.parameters(), *model.buffers()):
            alike[x.shape, x.dtype].append(x)
        for own in (*self._first.parameters(), *self._first.buffers()):
            if (equal := next((x for x in alike[own.shape, own.dtype] if torch.equal(x, own)), None)) is not None:
                own.data = equal.data

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
        prompt_length: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        last_only = {"logits_to_keep": 1} if self._first.transformer_task == "text-generation" else {}
        features = self._first({**inputs, **last_only, "modality": "text"})
        features[self._first.module_output_name] = features[self._first.module_output_name].float()
        for module in self._rest:
            if type(module).__name__ == "Pooling":
                states, skipped = features["token_embeddings"], None if module.include_prompt else prompt_length
                features["sentence_embedding"] = pooled(states, attention_mask, _modes(module), skipped)
            else:
                features = module(features)
        if self._activation is None:
            return {"sentence_embedding": features["sentence_embedding"]}
        return {"logits": features["scores"], "scores": self._activation(features["scores"].clone())}


def _load(name: str, task: str, dtype: str) -> Any:
    cause = "reading its pipeline needs sentence-transformers {}.{} or later, which is in the `hf` extra".format(
        *_OLDEST
    )
    if importlib.util.find_spec("sentence_transformers") is None:
        raise UnsupportedError(cause)
    import sentence_transformers

    if tuple(map(int, re.findall(r"\d+", sentence_transformers.__version__)[:2])) < _OLDEST:
        raise UnsupportedError(cause)
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    kind, options = getattr(sentence_transformers, _CLASSES[task]), {"dtype": getattr(torch, dtype)}
    try:
        return kind(name, device="cpu", local_files_only=os.path.isdir(name), model_kwargs=options).eval()
    except Exception as error:
        raise UnsupportedError(f"sentence-transformers cannot load it: {first_line(error)}") from None


def _modes(pooling: Any) -> Sequence[str]:
    return [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
