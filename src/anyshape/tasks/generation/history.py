"""The tokens of a generation so far."""

from __future__ import annotations

from array import array

import numpy as np

from anyshape.tensor import Array


class History:
    """It takes each step's tokens as a list, since a call of NumPy would be much of the Python in a step."""

    def __init__(self, prompt: Array) -> None:
        self.rows, self.length = prompt.shape
        self.last: list[int] = prompt[:, -1].tolist()
        self._columns = array("q", prompt.T.tobytes())

    def append(self, tokens: list[int]) -> None:
        self._columns.extend(tokens)
        self.last, self.length = tokens, self.length + 1

    def tokens(self) -> Array:
        return np.frombuffer(self._columns, np.int64).reshape(-1, self.rows).T.copy()
