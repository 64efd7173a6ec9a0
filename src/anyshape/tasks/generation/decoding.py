"""Feeds tokens to a file's functions, each call of which gives the next token of every row."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from anyshape.call.state import State
from anyshape.errors import ArchiveError
from anyshape.saved.load import LoadedFunction
from anyshape.tasks.generation.description import EXTEND, PADDED, PROMPT, STEP, Description
from anyshape.tasks.generation.rules import Choice
from anyshape.tensor import Array


def positions_of(mask: Array) -> Array:
    return (mask.cumsum(1) - 1) * mask


class Decoding:
    """The state of one generation. `length` counts the columns of tokens that it has been fed."""

    def __init__(
        self, loaded: LoadedFunction, description: Description, mask: Array, source: tuple[Array, Array] | None = None
    ) -> None:
        """`mask` is that of the prompt. `source` is the encoder's result and its mask."""
        self._loaded, self._description, self._mask, self._positions = loaded, description, mask, positions_of(mask)
        self._encoded, self._source_mask = source or (None, None)
        self._suffix = "" if (source[1] if source else mask).all() else PADDED
        self._extends = EXTEND + self._suffix in loaded.function_names
        self._step: Callable[..., Array] | None = None
        self._state: State | None = None
        self.length = 0

    @property
    def state(self) -> State:
        assert self._state is not None
        return self._state

    def resume(self, state: State, length: int) -> None:
        self._state, self.length = state, length

    def next_tokens(self, tokens: Array, choice: Choice) -> Array:
        """Feeds those of the tokens that are new, and returns the ones that follow."""
        end = tokens.shape[1]
        if end > self._positions.shape[1]:
            self._make_room(end)
        if not self.length:
            prompt = self._loaded.function(PROMPT + self._suffix)
            self._state = prompt.new_state()
            chosen = self._run(prompt, tokens, slice(0, 1 if self._description.by_token else end), choice)
        elif self._extends and end - self.length > 1:
            chosen = self._run(self._loaded.function(EXTEND + self._suffix), tokens, slice(self.length, end), choice)
        while self.length < end:
            self._step = self._step or self._loaded.function(STEP + self._suffix)
            chosen = self._run(self._step, tokens, self.length, choice)
        if not (isinstance(chosen, np.ndarray) and chosen.shape == tokens.shape[:1] and chosen.dtype == np.int64):
            raise ArchiveError("the file is malformed: a step does not give a token for each row")
        return chosen

    def _run(self, function: Callable[..., Array], tokens: Array, new: slice | int, choice: Choice) -> Array:
        end = new.stop if isinstance(new, slice) else new + 1
        mask = None if not self._suffix else self._mask[:, :end] if self._encoded is None else self._source_mask
        chosen = function(self._state, tokens[:, new], self._positions[:, new], mask, self._encoded, *choice)
        self.length = end
        return chosen

    def _make_room(self, end: int) -> None:
        more = np.arange(1, 2 * end)
        self._positions = np.concatenate([self._positions, self._positions[:, -1:] + more], 1)
        self._mask = np.concatenate([self._mask, np.ones((len(self._mask), len(more)), np.int64)], 1)


class RowByRow:
    """Serves a padded batch where the file has no functions for one, by giving each row a state of its own."""

    def __init__(self, loaded: LoadedFunction, description: Description, mask: Array) -> None:
        self._mask = mask.astype(bool)
        self._rows = [Decoding(loaded, description, np.ones((1, row.sum()), np.int64)) for row in mask]

    def next_tokens(self, tokens: Array, choice: Choice) -> Array:
        start = self._mask.shape[1]
        rows = (np.concatenate([x[:start][own], x[start:]])[None] for x, own in zip(tokens, self._mask, strict=True))
        pairs = enumerate(zip(self._rows, rows, strict=True))
        return np.concatenate([decoding.next_tokens(row, choice.of_row(at)) for at, (decoding, row) in pairs])
