"""`generate` with stop strings, and `stream`: text around the loop that generates tokens."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.tasks.text.streaming import StopStrings, text_pieces, until_stop_string
from anyshape.tasks.text.tokenizer import Tokenizer, checked_text, is_conversation
from anyshape.tensor import Array

if TYPE_CHECKING:
    from anyshape.tasks.generation import TokenGenerator

_NEW_TOKENS = 512  # The 20 that `generate` takes from transformers would cut most answers short.


class HasGenerator(Protocol):
    @property
    def _tokenizer(self) -> Tokenizer: ...

    @property
    def _generator(self) -> TokenGenerator: ...

    def _prepare_to_stream(self) -> None: ...


class TextGenerator:
    def __init__(self, model: HasGenerator) -> None:
        self._model = model

    def generate(self, inputs: Any = None, /, **options: Any) -> Array:
        """Takes the arguments of transformers' `generate`, and a `seed`. Returns its result as an array."""
        generator = self._model._generator
        inputs = options.pop("inputs", None) if inputs is None else inputs
        if isinstance(inputs, str) or is_conversation(inputs):
            fix = "call stream(), or generate(**model.tokenize(text))"
            raise ArgumentError("generate() takes token ids, and not text", fix=fix)
        if stops := self._stop_strings(options):
            prompts = () if generator.is_encoder_decoder else _prompts(inputs, options)
            options["stopping"] = _either(StopStrings(self._model._tokenizer, stops, prompts), options.get("stopping"))
        return generator.generate(inputs, **options)

    def stream(
        self,
        prompt: Any,
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yields the new text in pieces, up to any stop string. It takes the options of `generate`.

        The prompt is a list of messages, a string that gets no chat template, or a speech model's input features.
        """
        self._model._prepare_to_stream()
        generator, tokenizer = self._model._generator, self._model._tokenizer
        continued: list[int] = []
        if not is_conversation(prompt) and (tools is not None or chat_template_kwargs is not None):
            raise ArgumentError("tools and chat_template_kwargs are for a chat template", fix="pass messages")
        if generator.main_input != "input_ids":
            inputs = _one_row(prompt, generator.main_input)
        elif is_conversation(prompt):
            inputs = tokenizer.encode_chats([prompt], template_variables(tools, chat_template_kwargs))["input_ids"]
        elif isinstance(prompt, str):
            inputs = tokenizer.encode([checked_text(prompt, "the prompt")])["input_ids"]
            continued = [] if generator.is_encoder_decoder else inputs[0].tolist()
        else:
            raise ArgumentError(f"the prompt must be a string or a list of messages, not {reprlib.repr(prompt)}")
        if generator.main_input == "input_ids":
            if not inputs.size:
                raise ArgumentError("the prompt has no tokens", fix="pass some text")
            options.setdefault("attention_mask", np.ones_like(inputs))  # The padding token may be part of the text.
        limits = {**generator.description.defaults, **options}
        if limits.get("num_return_sequences") not in (None, 1):
            raise ArgumentError("stream() gives one text, so num_return_sequences must be 1", fix="call generate()")
        if limits.get("max_new_tokens") is None and limits.get("max_length") is None:
            context, used = generator.description.context, 1 if generator.is_encoder_decoder else inputs.shape[1]
            options["max_new_tokens"] = max(1, min(_NEW_TOKENS, context - used)) if context else _NEW_TOKENS
        if stops := self._stop_strings(options):  # One that is a special token is not in the text, and ends it too.
            options["stopping"] = _either(StopStrings(tokenizer, stops), options.get("stopping"))
        return self._pieces(generator.steps(inputs, **options), continued, stops)

    def _pieces(self, steps: Any, continued: Sequence[int], stops: Sequence[str]) -> Iterator[str]:
        with closing(steps):
            tokens = (step.item() for step in steps)
            yield from until_stop_string(text_pieces(self._model._tokenizer, tokens, continued), stops)

    def _stop_strings(self, options: dict[str, Any]) -> list[str]:
        """Takes them out of the options, since the generator would refuse them."""
        stops, options["stop_strings"] = options.get("stop_strings", self._model._generator.default_stop_strings), None
        stops = [stops] if isinstance(stops, str) else [] if stops is None else stops
        if not isinstance(stops, list | tuple | set | frozenset) or "" in stops:
            raise ArgumentError(f"stop_strings must be strings that are not empty, not {reprlib.repr(stops)}")
        return [checked_text(stop, "a stop string") for stop in stops]


def template_variables(tools: Any, others: Any) -> dict[str, Any]:
    if others is not None and not isinstance(others, Mapping):
        raise ArgumentError(f"chat_template_kwargs must be a dict, not {reprlib.repr(others)}")
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(x, Mapping) for x in tools)):
        raise ArgumentError(f"tools must be a list of JSON schemas, as dicts, not {reprlib.repr(tools)}")
    if "continue_final_message" in (others or {}):
        raise ArgumentError("continue_final_message is not supported", fix="pass the whole prompt as a string")
    return {"tools": tools, **(others or {})}


def _either(first: Any, second: Any) -> Any:
    return first if second is None else lambda row, tokens: first(row, tokens) or second(row, tokens)


def _prompts(inputs: Any, options: Mapping[str, Any]) -> Any:
    given = options.get("input_ids") if inputs is None else inputs
    return () if given is None else given.tolist() if hasattr(given, "tolist") else given


def _one_row(features: Any, name: str) -> Any:
    if isinstance(features, str) or not hasattr(features, "shape"):
        raise ArgumentError(f"this model takes {name} as an array, not {reprlib.repr(features)}")
    features = features[None] if len(features.shape) == 2 else features
    if tuple(features.shape[:1]) != (1,):
        cause = f"stream() takes the {name} of one input, but their shape is {list(features.shape)}"
        raise ArgumentError(cause, fix="call generate() for a batch")
    return features
