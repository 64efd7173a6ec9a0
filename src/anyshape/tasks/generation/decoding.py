"""Feeds tokens to a file's functions, each call of which gives the next token of every row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from anyshape.call.repetition import Repetition
from anyshape.call.state import State
from anyshape.errors import ArchiveError
from anyshape.saved.load import LoadedFunction
from anyshape.tasks.generation.description import EXTEND, PADDED, PROMPT, STEP, Description
from anyshape.tasks.generation.history import History
from anyshape.tasks.generation.rules import Choice
from anyshape.tensor import Array


def positions_of(mask: Array) -> Array:
    return (mask.cumsum(1) - 1) * mask


class Source(NamedTuple):
    """An encoder's result, and the mask of its input."""

    encoded: Array
    mask: Array | None


class Decoding:
    """The state of one generation. `length` counts the columns of tokens that it has been fed."""

    def __init__(
        self, loaded: LoadedFunction, description: Description, mask: Array, source: Source | None = None
    ) -> None:
        """`mask` is that of the prompt."""
        self._loaded, self._description, self._mask, self._positions = loaded, description, mask, positions_of(mask)
        self._encoded: Array | None = source.encoded if source else None
        self._source_mask: Array | None = source.mask if source else None
        self._suffix = "" if mask.all() and self._source_mask is None else PADDED
        self._extends = EXTEND + self._suffix in loaded.function_names
        self._state: State | None = None
        self._repetition: Repetition | None = None
        self._choice: Choice
        self.length, self._has_stepped = 0, False

    def resume(self, state: State, length: int) -> None:
        self._state, self.length = state, length

    def finish(self) -> State | None:
        """Returns the state, which holds `length` tokens."""
        if repetition := self._repetition:
            self._repetition = None
            repetition.end()
        return self._state

    def next_tokens(self, history: History, choice: Choice) -> list[int]:
        """Feeds those of the tokens that are new, and returns the ones that follow."""
        if self._has_stepped and history.length == self.length + 1 and (chosen := self._repeat(history, choice)):
            return chosen
        self.finish()
        return self.feed(history.tokens(), choice)

    def feed(self, tokens: Array, choice: Choice) -> list[int]:
        self._make_room(end := tokens.shape[1])
        if not self.length:
            self._state = self._loaded.function(PROMPT + self._suffix).new_state()
            chosen = self._run(PROMPT, tokens, slice(0, 1 if self._description.by_token else end), choice)
        elif self._extends and end - self.length > 1:
            chosen = self._run(EXTEND, tokens, slice(self.length, end), choice)
        while self.length < end:
            chosen = self._run(STEP, tokens, self.length, choice)
            self._has_stepped = True
        if not (isinstance(chosen, np.ndarray) and chosen.shape == tokens.shape[:1] and chosen.dtype == np.int64):
            raise ArchiveError("the file is malformed: a step does not give a token for each row")
        return chosen.tolist()

    def _mask_up_to(self, end: int) -> Array | None:
        return None if not self._suffix else self._mask[:, :end] if self._encoded is None else self._source_mask

    def _run(self, name: str, tokens: Array, new: slice | int, choice: Choice) -> Array:
        end, function = new.stop if isinstance(new, slice) else new + 1, self._loaded.function(name + self._suffix)
        chosen = function(
            self._state, tokens[:, new], self._positions[:, new], self._mask_up_to(end), self._encoded, *choice
        )
        self.length = end
        return chosen

    def _repeat(self, history: History, choice: Choice) -> list[int] | None:
        """Makes a step in the way of the last one, if it can."""
        if self._repetition:
            self._update(self._repetition, history, choice)
        else:
            self._repetition = self._new_repetition(history, choice)
        self._choice = choice
        chosen = self._repetition() if self._repetition else None
        self.length += chosen is not None
        return chosen

    def _new_repetition(self, history: History, choice: Choice) -> Repetition | None:
        self._make_room(history.length)
        tokens, positions = np.array(history.last, np.int64), self._positions[:, self.length].copy()
        self._last_tokens, self._last_positions = tokens.data, positions.data
        step, mask = self._loaded.function(STEP + self._suffix), self._mask_up_to(history.length)
        return step.repetition(self._state, tokens, positions, mask, self._encoded, *choice)

    def _update(self, repetition: Repetition, history: History, choice: Choice) -> None:
        for row, token in enumerate(history.last):
            self._last_tokens[row] = token
            self._last_positions[row] += 1
        if choice is not self._choice:  # Its numbers stay the same throughout a generation.
            for name, old, new in zip(choice._fields, self._choice, choice, strict=True):
                if new is not old and isinstance(new, np.ndarray):
                    repetition.replace(name, new)
        if self._suffix and self._encoded is None:
            self._make_room(history.length)
            repetition.replace("mask", self._mask[:, : history.length])

    def _make_room(self, end: int) -> None:
        if end <= self._positions.shape[1]:
            return
        more = np.arange(1, 2 * end)
        self._positions = np.concatenate([self._positions, self._positions[:, -1:] + more], 1)
        self._mask = np.concatenate([self._mask, np.ones((len(self._mask), len(more)), np.int64)], 1)


class RowByRow:
    """Serves a padded batch where the file has no functions for one, by giving each row a state of its own."""

    def __init__(self, loaded: LoadedFunction, description: Description, mask: Array) -> None:
        self._mask = mask.astype(bool)
        self._rows = [Decoding(loaded, description, np.ones((1, row.sum()), np.int64)) for row in mask]

    def next_tokens(self, history: History, choice: Choice) -> list[int]:
        start, chosen = self._mask.shape[1], []
        for at, (decoding, own, tokens) in enumerate(zip(self._rows, self._mask, history.tokens(), strict=True)):
            chosen += decoding.feed(np.concatenate([tokens[:start][own], tokens[start:]])[None], choice.of_row(at))
        return chosen
