"""The generation loop. Each step is one native call, which also chooses the tokens."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anyshape.errors import ArchiveError, ArgumentError, Error, NumberError, ShapeError, UnsupportedError
from anyshape.saved.load import LoadedFunction
from anyshape.tasks.generation.decoding import Decoding, RowByRow
from anyshape.tasks.generation.description import ATTACHMENT, ENCODE, EXTEND, PADDED, STEP, read_description
from anyshape.tasks.generation.history import History
from anyshape.tasks.generation.inputs import prompt_mask, read_features, read_mask, read_tokens
from anyshape.tasks.generation.options import Options, read_option, resolve
from anyshape.tasks.generation.prefixes import Prefix, Prefixes
from anyshape.tasks.generation.rules import Rules, best_among
from anyshape.tasks.generation.speech import speech_prompt, transcripts
from anyshape.tensor import Array

Stopping: TypeAlias = Callable[[int, list[int]], bool]

_DEFAULT_NEW_TOKENS = 20


class _Start(NamedTuple):
    options: Options
    prompt: Array
    mask: Array
    decoding: Decoding | RowByRow
    most: int  # This is the greatest length, with the prompt.
    stopping: Stopping | None


class TokenGenerator:
    """Generates with a file that `anyshape export` made of a decoder or an encoder-decoder. Threads may share one."""

    def __init__(self, loaded: LoadedFunction) -> None:
        if ATTACHMENT not in loaded.attachments:
            raise UnsupportedError("this file cannot generate", fix="export a model that has a language-model head")
        self._loaded, self.description = loaded, read_description(loaded.attachments[ATTACHMENT])
        self._prefixes, defaults = Prefixes(self.description), self.description.defaults
        self.is_encoder_decoder: bool = self.description.is_encoder_decoder
        self.main_input: str = self.description.main_input
        stops = defaults.get("stop_strings") or []
        stops = [stops] if isinstance(stops, str) else stops
        try:
            self.end_tokens: tuple[int, ...] = read_option("eos_token_id", defaults.get("eos_token_id"))
            if not (isinstance(stops, list) and all(isinstance(text, str) for text in stops)):
                raise ArgumentError("stop_strings must be text")
        except ArgumentError as error:
            raise ArchiveError(f"the file's defaults are malformed: {error.cause}") from None
        self.default_stop_strings: tuple[str, ...] = tuple(stops)

    def generate(self, inputs: Any = None, /, *, stopping: Stopping | None = None, **options: Any) -> Array:
        """Takes the arguments of transformers' `generate`, and `seed`, and returns its result as an array.

        `stopping` gets a row and its new tokens so far after each step, and ends that row by returning True.
        """
        start = self._start(inputs, stopping, options)
        new = np.array(list(self._steps(start)), np.int64).T.copy()
        return transcripts(new, start.options) if self.description.speech else np.concatenate([start.prompt, new], 1)

    def steps(
        self, inputs: Any = None, /, *, stopping: Stopping | None = None, **options: Any
    ) -> Generator[Array, None, None]:
        """Yields each step's token for every row, as it is made. A row that has ended has the pad token."""
        return _as_arrays(self._steps(self._start(inputs, stopping, options)))

    def forget(self) -> None:
        """Frees the states that are kept for prompts that begin like earlier ones."""
        self._prefixes = Prefixes(self.description)

    def has_function(self, name: str) -> bool:
        return name in self._loaded.function_names

    def _start(self, inputs: Any, stopping: Stopping | None, given: dict[str, Any]) -> _Start:
        description, name = self.description, self.main_input
        found = [x for x in (inputs, given.pop(name, None), given.pop("inputs", None)) if x is not None]
        if found[1:]:
            raise ArgumentError(f"the argument {name!r} was given twice")
        inputs = found[0] if found else None
        mask = given.pop("attention_mask", None)
        prompt = given.pop("decoder_input_ids", None) if self.is_encoder_decoder else None
        if stopping is not None and not callable(stopping):
            raise ArgumentError(f"stopping must be a function, not {type(stopping).__name__}")
        options = resolve(description.defaults | {"stop_strings": None} if stopping else description.defaults, given)  # type: ignore[operator]
        if not description.speech and (options.language, options.task) != (None, None):
            raise ArgumentError("only a speech model takes a language or a task")
        if inputs is None and (self.is_encoder_decoder or options.bos_token_id is None):
            raise ArgumentError(f"the argument {name!r} is missing")
        decoding: Decoding | RowByRow
        if self.is_encoder_decoder:
            prompt, decoding = self._start_decoder(self._encode(inputs, mask, options), prompt, options)
            mask = np.ones_like(prompt)
        else:
            prompt = read_tokens(name, [[options.bos_token_id]] if inputs is None else inputs)
            pair = prompt, prompt_mask(mask, prompt, options)
            prompt, mask = (x.repeat(options.num_return_sequences, 0) for x in pair)
            is_served = mask.all() or self.has_function(STEP + PADDED)
            decoding = (Decoding if is_served else RowByRow)(self._loaded, description, mask)
        return _Start(options, prompt, mask, decoding, self._greatest_length(prompt, options, stopping), stopping)

    def _encode(self, inputs: Any, mask: Any, options: Options) -> tuple[Array, Array]:
        description, name = self.description, self.main_input
        if description.source_shape:
            source = read_features(name, inputs, 1 + len(description.source_shape))
            if not (mask is None or description.speech or np.all(np.asarray(mask) == 1)):
                raise UnsupportedError(f"a file takes no padded {name}", fix="generate for one row at a time")
            mask = np.ones((len(source), 1), np.int64)
        else:
            mask = read_mask(mask, (source := read_tokens(name, inputs)).shape)
            _require_within(description.source_context, source.shape[1], f"{name} has {source.shape[1]:,} tokens")
        if not (mask.all() or self.has_function(ENCODE + PADDED)):
            raise UnsupportedError("this model takes no padded batch", fix="generate for one row at a time")
        function = self._loaded.function(ENCODE if mask.all() else ENCODE + PADDED)
        encoded = function(source, None if mask.all() else mask)
        return encoded.repeat(options.num_return_sequences, 0), mask.repeat(options.num_return_sequences, 0)

    def _start_decoder(self, source: tuple[Array, Array], given: Any, options: Options) -> tuple[Array, Decoding]:
        rows, description = len(source[1]), self.description
        first = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
        if first is None:
            raise ArgumentError("the model names no token to start with", fix="pass decoder_start_token_id")
        start = np.full((rows, 1), first, np.int64)
        decoding = Decoding(self._loaded, description, np.ones_like(start), source)

        def detect(tokens: Sequence[int]) -> Array:
            return np.array(decoding.feed(start, best_among(tokens, rows, description.vocabulary)))

        if given is None:
            return speech_prompt(description.speech, options, start, detect) if description.speech else start, decoding
        prompt = read_tokens("decoder_input_ids", given).repeat(options.num_return_sequences, 0)
        if len(prompt) != rows:
            raise ShapeError(f"decoder_input_ids and {self.main_input} must have the same number of rows")
        if description.speech and (options.language, options.task) != (None, None):
            raise ArgumentError("decoder_input_ids takes the place of language and task", fix="pass one or the other")
        lacks_start = not description.speech and (prompt[:, 0] != first).all()
        return np.concatenate([start, prompt], 1) if lacks_start else prompt, decoding

    def _greatest_length(self, prompt: Array, options: Options, stopping: Stopping | None) -> int:
        length, context = prompt.shape[1], self.description.context
        _require_within(context, length, f"the prompt has {length:,} tokens")
        if options.max_new_tokens is not None:
            most = length + options.max_new_tokens
        elif options.max_length is None or self.description.speech:
            most = length + (options.max_length or _DEFAULT_NEW_TOKENS)
            most = most if context is None else min(most, context)
            _require_within(context, length + 1, f"the prompt has {length:,} tokens and leaves no room")
        elif (most := options.max_length) <= length:
            raise ArgumentError(
                f"the prompt has {length:,} tokens, and max_length is {most:,}", fix="pass max_new_tokens"
            )
        least = min(length + (options.min_new_tokens or 0), most) if options.eos_token_id else most
        if not stopping:
            _require_within(context, least - 1, f"the prompt and its new tokens would come to {least:,}")
        return most

    def _steps(self, start: _Start) -> Generator[list[int], None, None]:
        prompt, mask, decoding, history = start.prompt, start.mask, start.decoding, History(start.prompt)
        if isinstance(decoding, RowByRow):
            yield from self._loop(start, history)
            return
        may_extend = self.description.by_token or self.has_function(EXTEND if mask.all() else EXTEND + PADDED)
        reuses = may_extend and start.options.reuse_prefix
        if reuses and (found := self._prefixes.take(prompt, mask)):
            decoding.resume(*found)
        reused = decoding.length
        with suppress(GeneratorExit):  # After any other exception, the state may be half updated.
            yield from self._loop(start, history)
        if (state := decoding.finish()) is not None and reuses:
            self._prefixes.keep(Prefix(state, history.tokens()[:, : decoding.length], mask, reused))

    def _loop(self, start: _Start, history: History) -> Generator[list[int], None, None]:
        options, _, mask, decoding, most, stopping = start
        rules, context = Rules(options, self.description.vocabulary, mask, most), self.description.context
        ends, filler = frozenset(options.eos_token_id), options.filler
        new: dict[int, list[int]] = {row: [] for row in range(history.rows)}  # It has the rows that have not ended.
        for length in range(history.length, most):
            if context is not None and length > context:
                _require_within(context, length, f"the text has reached {length:,} tokens without ending")
            try:
                chosen = decoding.next_tokens(history, rules.choice(history))
            except Error as error:  # The list of a step's calls would not help whoever asked for tokens.
                error.because = ()
                raise
            shown = chosen.copy()
            for row, token in enumerate(shown):
                if row not in new:  # The model is not fed the pad token, which it may lack.
                    chosen[row] = max(token, 0)
                    shown[row] = chosen[row] if filler is None else filler
                elif token < 0:
                    raise NumberError(f"no token can follow in row {row}: each is ruled out, or its score is NaN")
                else:
                    new[row].append(token)
                    if (stopping and stopping(row, new[row])) or token in ends:
                        del new[row]
            history.append(chosen)
            yield shown
            if not new:
                return


def _as_arrays(steps: Generator[list[int], None, None]) -> Generator[Array, None, None]:
    with closing(steps):
        for tokens in steps:
            yield np.array(tokens, np.int64)


def _require_within(context: int | None, length: int, what: str) -> None:
    if context is not None and length > context:
        fix = "shorten the prompt, or ask for fewer new tokens"
        raise ShapeError(f"{what}, but the model's context length is {context:,}", fix=fix)
