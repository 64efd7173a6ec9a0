"""A sentence-transformers pipeline, as a second call of a model's file: tokens in, and embeddings or scores out."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.interop.pooling import POOLING_MODES, pooled
from anyshape.frontends.torch.interop.pretrained import first_line, json_of
from anyshape.tasks.text.settings import (
    EMBEDDING,
    PIPELINE_PREFIX,
    PROMPT_LENGTH,
    RERANKING,
    TOKEN_INPUTS,
    PipelineSettings,
    as_attachment,
)
from anyshape.tensor import Array

MASK = PIPELINE_PREFIX + "attention_mask"
_CLASSES = {EMBEDDING: "SentenceTransformer", RERANKING: "CrossEncoder"}
# These treat each text by itself, whatever its batch and its padding, and so can be traced as they are.
_AFTER_THE_MODEL = "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "WeightedLayerPooling", "LogitScore"
_SETTINGS_THAT_WE_LACK = "processing_kwargs", "query_length", "document_length", "query_expansion"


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
        for module in self._rest:
            module.float()
        pools = [module for module in self._rest if type(module).__name__ == "Pooling"]
        if unknown := [mode for module in pools for mode in _modes(module) if mode not in POOLING_MODES]:
            raise UnsupportedError(f"it pools by {unknown[0]}, which anyshape lacks")
        self._includes_prompt = all(module.include_prompt for module in pools)
        self._activation = self.original.activation_fn if task == RERANKING else None

    def _require_plain_text(self) -> None:
        first = self._first
        if lacking := [name for name in _SETTINGS_THAT_WE_LACK if getattr(first, name, None)]:
            raise UnsupportedError(f"its pipeline sets {lacking[0]}, which anyshape lacks")
        if "message" in first.modality_config:
            raise UnsupportedError("its pipeline puts each text through a chat template, which anyshape's do not")
        if "text" not in first.modality_config or first.processor is not self.tokenizer:
            raise UnsupportedError(f"its pipeline needs a {type(first.processor).__name__}, and not only a tokenizer")
        if "attention_mask" not in self.tokenizer("a"):
            raise UnsupportedError("its tokenizer gives no attention_mask, so its results depend on the padding")

    def attachments(self) -> dict[str, str]:
        original, labels = self.original, []
        if self.task == RERANKING:
            names = getattr(original.config, "id2label", None) or {}
            names = names if len(names) == original.num_labels else {}
            labels = [str(names.get(at, f"LABEL_{at}")) for at in range(original.num_labels)]
        width = getattr(original, "truncate_dim", None)
        settings = PipelineSettings(
            original.prompts, original.default_prompt_name, self._includes_prompt, width, labels
        )
        return {self.task: as_attachment(settings)}

    def expected(self, inputs: Sequence[Any], **options: Any) -> Array:
        """Returns what sentence-transformers itself gives."""
        method = self.original.encode if self.task == EMBEDDING else self.original.predict
        return method(list(inputs), show_progress_bar=False, **options)

    def inputs(self, texts: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments of the call that `forward_beside` adds."""
        named = dict(self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"))
        named |= {} if self._includes_prompt else {PROMPT_LENGTH: torch.tensor(1)}
        return {PIPELINE_PREFIX + name: x for name, x in named.items()}

    def forward_beside(self, model: torch.nn.Module) -> Callable[..., Any]:
        """Returns the model's own call, with further keywords that run the pipeline in its place."""
        _share_equal_weights(self._first, model)
        added = [PIPELINE_PREFIX + name for name in (*TOKEN_INPUTS, PROMPT_LENGTH)]

        def forward(*args: Any, **kwargs: Any) -> Any:
            if MASK not in kwargs:
                return model(*args, **kwargs)
            return self._run({name.removeprefix(PIPELINE_PREFIX): kwargs[name] for name in added if name in kwargs})

        own = list(inspect.signature(model.forward).parameters.values())
        own += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in added]
        forward.__signature__ = inspect.Signature(sorted(own, key=lambda one: one.kind))  # type: ignore[attr-defined]
        forward.__qualname__ = f"{type(model).__name__}.forward"
        return forward

    def _run(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        skipped, mask = inputs.pop(PROMPT_LENGTH, None), inputs["attention_mask"]
        last_only = {"logits_to_keep": 1} if self._first.transformer_task == "text-generation" else {}
        features = self._first({**inputs, **last_only, "modality": "text"})
        features[self._first.module_output_name] = features[self._first.module_output_name].float()
        for module in self._rest:
            if type(module).__name__ == "Pooling":
                own = None if module.include_prompt else skipped
                features["sentence_embedding"] = pooled(features["token_embeddings"], mask, _modes(module), own)
            else:
                features = module(features)
        if self._activation is None:
            return {"sentence_embedding": features["sentence_embedding"]}
        return {"logits": features["scores"], "scores": self._activation(features["scores"].clone())}


def _load(name: str, task: str, dtype: str) -> Any:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise UnsupportedError("reading its pipeline needs sentence-transformers, which is in the `hf` extra")
    import sentence_transformers

    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    kind, options = getattr(sentence_transformers, _CLASSES[task]), {"dtype": getattr(torch, dtype)}
    try:
        return kind(name, device="cpu", local_files_only=os.path.isdir(name), model_kwargs=options).eval()
    except Exception as error:
        raise UnsupportedError(f"sentence-transformers cannot load it: {first_line(error)}") from None


def _modes(pooling: Any) -> Sequence[str]:
    return [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode


def _share_equal_weights(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Both were loaded from one checkpoint, and a file holds each piece of memory once."""
    alike = defaultdict(list)
    for x in (*other.parameters(), *other.buffers()):
        alike[x.shape, x.dtype].append(x)
    for own in (*module.parameters(), *module.buffers()):
        if (equal := next((x for x in alike[own.shape, own.dtype] if torch.equal(x, own)), None)) is not None:
            own.data = equal.data
