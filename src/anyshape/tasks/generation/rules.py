"""Turns the options and the tokens so far into the inputs of the sampler, which is part of each step's program."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.tasks.generation.history import History
from anyshape.tasks.generation.options import Options
from anyshape.tensor import Array

LOWEST_SCORE = -32.0  # The search for the edge of the nucleus starts this far below the best score.
_STEPS = (-LOWEST_SCORE * 0.5 ** np.arange(1, 21)).astype(np.float32)
_MOST_TIES = 16  # Scores often tie in half precision.
_LEAST_TEMPERATURE = 1e-20  # Scores that are divided by it are still finite.


class Choice(NamedTuple):
    """The sampler's inputs. It samples all the rows in one of two ways, or else takes the best token of each."""

    bias: Array  # It is added to the scores, and is minus infinity for the tokens that are ruled out.
    seen: Array  # The penalty applies to these tokens.
    settings: Array  # These are the penalty, the temperature, top-p and min-p.
    steps: Array  # The search for the edge of the nucleus moves by each of these, or stays.
    uniform: Array  # Each row has two numbers above 0 and at most 1.
    top_k: int
    candidates: int  # This many of the best tokens are sorted, which leaves room for those that tie with the last.
    top_rows: int  # This many rows are sampled among their `top_k` best tokens.
    whole_rows: int  # This many are sampled among all tokens.

    def of_row(self, row: int) -> Choice:
        own = slice(row, row + 1)
        arrays = self.bias[own], self.seen[own], self.settings, self.steps, self.uniform[own]
        return Choice(*arrays, self.top_k, self.candidates, min(self.top_rows, 1), min(self.whole_rows, 1))


def best_among(tokens: Iterable[int] | None, rows: int, vocabulary: int) -> Choice:
    """Returns the inputs for a greedy choice among these tokens, or among all."""
    bias = np.zeros((rows, vocabulary), np.float32)
    if tokens is not None:
        _allow_only(bias, tokens)
    settings, ones = np.array([1, 1, 1, 0], np.float32), np.ones((rows, 2), np.float32)
    return Choice(bias, np.zeros((rows, 0), np.int64), settings, np.zeros(1, np.float32), ones, 1, 1, 0, 0)


def _rule_out(bias: Array, tokens: Iterable[int]) -> None:
    bias[..., [token for token in tokens if 0 <= token < bias.shape[-1]]] = -math.inf


def _allow_only(bias: Array, tokens: Iterable[int]) -> None:
    if outside := [token for token in tokens if not 0 <= token < bias.shape[-1]]:
        raise ArgumentError(f"the token {outside[0]} cannot be forced, since the model has only {bias.shape[-1]}")
    bias[...] = -math.inf
    bias[..., list(tokens)] = 0


class Rules:
    def __init__(self, options: Options, vocabulary: int, mask: Array, most: int) -> None:
        """`mask` is that of the prompt, and `most` is the greatest length, with the prompt."""
        rows, self._start = mask.shape
        self._options, self._most, self._padding = options, most, mask.argmax(1)
        self._has_padding = bool(self._padding.any())
        self._least = options.min_length if options.min_new_tokens is None else self._start + options.min_new_tokens
        self._first = self._start + (self._start == 1 and options.forced_bos_token_id is not None)
        words = [word for word in options.bad_words_ids if word[1:] or word[0] not in options.eos_token_id]
        self._words = [(list(word[:-1]), word[-1]) for word in words if word[1:]]
        self._base = base = best_among(None, rows, vocabulary)
        _rule_out(base.bias, [*options.suppress_tokens, *(word[0] for word in words if not word[1:])])
        base.settings[0] = options.repetition_penalty
        if options.do_sample:
            base.settings[1:] = max(options.temperature, _LEAST_TEMPERATURE), options.top_p, options.min_p
            base, top_k = base._replace(steps=_STEPS) if options.top_p < 1 else base, options.top_k
            among_best = base._replace(top_k=top_k, candidates=min(top_k + _MOST_TIES, vocabulary), top_rows=rows)
            self._base = among_best if 0 < top_k < vocabulary else base._replace(whole_rows=rows)
        self._random = random.Random(None if options.seed is None else options.seed % 2**64)
        self._uniform: Any = base.uniform.reshape(-1).data
        self._biases: dict[tuple[bool, ...], Choice] = {(False,) * 4: self._base}

    def choice(self, history: History) -> Choice:
        """Returns the inputs for the step that follows these tokens."""
        options, length = self._options, history.length
        phase = (
            length < self._least,
            length == self._first and bool(options.begin_suppress_tokens),
            length == 1 and options.forced_bos_token_id is not None,
            length == self._most - 1 and bool(options.forced_eos_token_id),
        )
        choice = self._biases.get(phase) or self._biases.setdefault(phase, self._in_phase(*phase))
        if (self._words or options.no_repeat_ngram_size) and not any(phase[2:]):
            choice = choice._replace(bias=self._without_repeats(choice.bias, history.tokens()))
        if options.repetition_penalty != 1:
            tokens = history.tokens()
            choice = choice._replace(seen=self._without_padding(tokens) if self._has_padding else tokens)
        for at in range(len(self._uniform)) if options.do_sample else ():
            self._uniform[at] = 1 - self._random.random()
        return choice

    def _in_phase(self, is_short: bool, is_first: bool, forces_start: bool, forces_end: bool) -> Choice:
        options, bias = self._options, self._base.bias.copy()
        _rule_out(bias, options.eos_token_id * is_short + options.begin_suppress_tokens * is_first)
        if forces_end or forces_start:
            _allow_only(bias, options.forced_eos_token_id if forces_end else [options.forced_bos_token_id or 0])
        return self._base._replace(bias=bias)

    def _without_padding(self, tokens: Array) -> Array:
        first = np.take_along_axis(tokens, self._padding[:, None], 1)
        return np.where(np.arange(tokens.shape[1]) < self._padding[:, None], first, tokens)

    def _without_repeats(self, bias: Array, tokens: Array) -> Array:
        """Rules out each token that would complete a bad word, or an n-gram that its row already has."""
        bias, size, length = bias.copy(), self._options.no_repeat_ngram_size, tokens.shape[1]
        longest = max((len(start) for start, _ in self._words), default=0)
        for own, row in zip(bias, tokens, strict=True):
            end = row[max(length - longest, 0) :].tolist()
            _rule_out(own, [last for start, last in self._words if len(start) < length and end[-len(start) :] == start])
            if 0 < size <= length:
                grams = np.lib.stride_tricks.sliding_window_view(row, size)
                _rule_out(own, grams[(grams[:, :-1] == row[length - size + 1 :]).all(1), -1].tolist())
        return bias
