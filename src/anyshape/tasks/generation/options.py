"""The options of one generation: transformers' names, from the call or else from the model's defaults."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from anyshape.errors import ArgumentError, UnsupportedError

# Each of these is an error unless it is None or has this value, with which it does nothing.
_LACKING: dict[str, Any] = {
    "num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0, "dola_layers": None,
    "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": None, "sequence_bias": None,
    "force_words_ids": None, "constraints": None, "guidance_scale": 1, "watermarking_config": None,
    "token_healing": False, "remove_invalid_values": False, "max_time": None, "stop_strings": [],
    "output_attentions": False, "output_hidden_states": False, "output_scores": False, "output_logits": False,
    "return_dict_in_generate": False, "return_timestamps": False, "return_token_timestamps": False,
    "return_segments": False, "no_speech_threshold": None, "logprob_threshold": None, "prompt_ids": None,
    "compression_ratio_threshold": None, "condition_on_prev_tokens": False, "logits_processor": [],
    "stopping_criteria": [], "prefix_allowed_tokens_fn": None, "streamer": None, "assistant_model": None,
    "generation_config": None, "inputs_embeds": None, "position_ids": None, "token_type_ids": None,
    "decoder_attention_mask": None, "encoder_outputs": None, "past_key_values": None, "cache": None,
    "prompt_lookup_num_tokens": None, "assistant_early_exit": None, "use_mtp": False,
}  # fmt: skip
# These change only how transformers computes, or only beam search.
_WITHOUT_EFFECT = frozenset({
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "prefill_chunk_size", "low_memory", "early_stopping", "length_penalty", "renormalize_logits",
})  # fmt: skip
_SHAPING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _invalid(name: str, wanted: str, value: Any) -> ArgumentError:
    return ArgumentError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def _whole(least: int) -> Callable[[str, Any], int]:
    def read(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
            raise _invalid(name, f"a whole number of at least {least}", value)
        return int(value)

    return read


def _real(wanted: str, fits: Callable[[float], bool]) -> Callable[[str, Any], float]:
    def read(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not fits(value):
            raise _invalid(name, wanted, value)
        return float(value)

    return read


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise _invalid(name, "True or False", value)
    return bool(value)


def _tokens(name: str, value: Any) -> tuple[int, ...]:
    each = value if isinstance(value, list | tuple | set | frozenset | range) else [value]
    return tuple(_whole(-1)(f"each token of {name}", _plain(token)) for token in each)


def _words(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(_plain(x), list | tuple) and len(x) for x in value):
        raise _invalid(name, "a list of lists of tokens", value)
    return tuple(_tokens(name, _plain(word)) for word in value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _invalid(name, "text", value)
    return value


def _texts(name: str, value: Any) -> str | tuple[str, ...]:
    return tuple(_text(name, x) for x in value) if isinstance(value, list | tuple) else _text(name, value)


def _option(read: Callable[[str, Any], Any], default: Any = None) -> Any:
    return field(default=default, metadata={"read": read})


_FRACTION = _real("a number from 0 to 1", lambda x: 0 <= x <= 1)


@dataclass
class Options:
    max_new_tokens: int | None = _option(_whole(1))
    max_length: int | None = _option(_whole(1))
    min_new_tokens: int | None = _option(_whole(0))
    min_length: int = _option(_whole(0), 0)
    do_sample: bool = _option(_flag, False)
    temperature: float = _option(_real("a number of at least 0", lambda x: 0 <= x < 1e38), 1.0)
    top_k: int = _option(_whole(0), 0)
    top_p: float = _option(_FRACTION, 1.0)
    min_p: float = _option(_FRACTION, 0.0)
    seed: int | None = _option(_whole(-(2**63)))
    num_return_sequences: int = _option(_whole(1), 1)
    repetition_penalty: float = _option(_real("a number above 0", lambda x: 0 < x < math.inf), 1.0)
    no_repeat_ngram_size: int = _option(_whole(0), 0)
    bad_words_ids: tuple[tuple[int, ...], ...] = _option(_words, ())
    suppress_tokens: tuple[int, ...] = _option(_tokens, ())
    begin_suppress_tokens: tuple[int, ...] = _option(_tokens, ())
    forced_bos_token_id: int | None = _option(_whole(0))
    forced_eos_token_id: tuple[int, ...] = _option(_tokens, ())
    eos_token_id: tuple[int, ...] = _option(_tokens, ())
    pad_token_id: int | None = _option(_whole(-(2**63)))
    bos_token_id: int | None = _option(_whole(-1))
    decoder_start_token_id: int | None = _option(_whole(0))
    language: str | tuple[str, ...] | None = _option(_texts)
    task: str | None = _option(_text)
    reuse_prefix: bool = _option(_flag, True)

    @property
    def filler(self) -> int | None:
        """The token for rows that have ended."""
        return next(iter(self.eos_token_id), None) if self.pad_token_id is None else self.pad_token_id


_READERS = {one.name: one.metadata["read"] for one in fields(Options)}


def read_option(name: str, value: Any) -> Any:
    return getattr(Options, name) if value is None else _READERS[name](name, _plain(value))


def resolve(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """An option that is given as None is turned off, whatever the model's default is."""
    merged = {"top_k": 50, **defaults, **given}  # That is transformers' own default.
    if given.get("max_length") is not None and "max_new_tokens" not in given:
        merged.pop("max_new_tokens", None)
    for name, value in merged.items():
        if name not in _READERS:
            _refuse_unless_idle(name, value, name not in given)
    options = Options(**{name: read_option(name, x) for name, x in merged.items() if name in _READERS})
    if given.get("do_sample") is None:  # These mean nothing to a greedy search, so they ask for sampling.
        options.do_sample |= any(name in given and getattr(options, name) != x for name, x in _SHAPING.items())
    options.do_sample &= options.temperature > 0
    if options.num_return_sequences > 1 and not options.do_sample:
        raise ArgumentError("a greedy search has only one result for each prompt", fix="pass do_sample=True")
    return options


def _refuse_unless_idle(name: str, value: Any, is_default: bool) -> None:
    if name in _WITHOUT_EFFECT and not (isinstance(value, str) and value == "quantized"):
        return
    if name not in _LACKING and name not in _WITHOUT_EFFECT and not is_default and value is not None:
        import difflib  # Only an error needs it, so start-up does without.

        close = difflib.get_close_matches(name, _READERS, 1)
        raise ArgumentError(f"there is no option {name!r}", fix=f"did you mean {close[0]!r}?" if close else None)
    idle, plain = _LACKING.get(name), _plain(value)
    if plain is None or (idle is not None and (list(plain) if isinstance(plain, tuple) else plain) == idle):
        return
    setting = f"{name}={reprlib.repr(value)}"
    cause = f"the model's own default is {setting}, which" if is_default else setting
    raise UnsupportedError(f"{cause} is not supported in a file", fix=f"pass {name}={idle!r} to do without it")
