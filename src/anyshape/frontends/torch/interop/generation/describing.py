"""Reads what generation needs to know from a model's configurations."""

from __future__ import annotations

import inspect
import json
import sys
from typing import Any

import transformers

from anyshape.errors import UnsupportedError
from anyshape.tasks.generation.description import Speech

_DECODER_LIMITS = "max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len"
_ENCODER_LIMITS = "max_encoder_position_embeddings", "max_position_embeddings"
_SPEECH_OPTIONS = (
    "language", "task", "return_timestamps", "no_speech_threshold", "logprob_threshold", "compression_ratio_threshold",
    "condition_on_prev_tokens",
)  # fmt: skip


def _limit(config: Any, names: tuple[str, ...]) -> int | None:
    return next((n for name in names if type(n := getattr(config, name, None)) is int and n > 0), None)


def context_of(model: Any) -> int | None:
    """LongRoPE changes its frequencies at its original length, which spoils all the keys in a cache."""
    config = model.config.get_text_config(decoder=True)
    rotary = getattr(config, "rope_parameters", None) or {}
    for own in (rotary, *(x for x in rotary.values() if isinstance(x, dict))):
        if own.get("rope_type") == "longrope":
            return int(own["original_max_position_embeddings"])
    return _limit(config, _DECODER_LIMITS) or _limit(model.config, _DECODER_LIMITS)


def source_context_of(model: Any) -> int | None:
    return _limit(getattr(model.get_encoder(), "config", model.config), _ENCODER_LIMITS)


def defaults_of(model: Any, speech: Speech | None) -> dict[str, Any]:
    """A checkpoint may have other entries too, which transformers does not read either."""
    known = {*vars(transformers.GenerationConfig()), *(_SPEECH_OPTIONS if speech else ())} - {"transformers_version"}
    defaults = {name: x for name, x in vars(model.generation_config).items() if name in known and name[0] != "_"}
    about_assistants = [name for name in defaults if "assistant" in name or name.endswith("lookbehind")]
    kept = {name: x for name, x in defaults.items() if x is not None and name not in about_assistants}
    return json.loads(json.dumps(kept, default=repr))


def speech_of(model: Any) -> Speech | None:
    """A model with a `generate` of its own is exported only if that takes a language and a task."""
    generate, config = inspect.unwrap(type(model).generate), model.generation_config
    if generate is inspect.unwrap(transformers.GenerationMixin.generate):
        return None
    if not {"language", "task"} <= inspect.signature(generate).parameters.keys():
        raise UnsupportedError("it has a `generate` of its own, whose Python a file cannot hold")
    by_token = dict(getattr(config, "lang_to_id", None) or {})
    languages = by_token | {token.strip("<|>"): number for token, number in by_token.items()}
    names = getattr(sys.modules[generate.__module__], "TO_LANGUAGE_CODE", {})
    languages |= {name: languages[code] for name, code in names.items() if code in languages}
    pairs = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None) or []
    if [position for position, _ in pairs] != list(range(1, len(pairs) + 1)):
        raise UnsupportedError(f"its forced_decoder_ids, {pairs}, are not a prompt")
    tasks, no_timestamps = getattr(config, "task_to_id", None) or {}, getattr(config, "no_timestamps_token_id", None)
    return Speech(languages, dict(tasks), no_timestamps, [token for _, token in pairs])
