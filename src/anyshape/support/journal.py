"""Makes a user's operator run once for each call, though the call may be traced, run and then run again in Python.

Each of those passes over the code meets the operators in the same order, and takes the results of the earlier ones.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Self

import numpy as np

from anyshape.support.pytree import map_leaves, unnested

_ROUNDING = {2: 1e-2, 4: 1e-4, 8: 1e-10}  # By the size of a float. It is relative to a tensor's largest element.


class Run:
    """One run of an operator. `written` has the positions of the arguments that it writes to."""

    def __init__(self, operator: Hashable, arguments: Sequence[Any], written: Collection[int]) -> None:
        self.operator, self.arguments, self.written = operator, arguments, written
        self._returned: Any = None
        self.error: Exception | None = None

    def as_array(self, value: Any) -> Any:
        """Returns a tensor as a NumPy array, and anything else as it is."""
        return value.detach().cpu().numpy() if hasattr(value, "numpy") else value

    def make(self, call: Callable[[], Any]) -> Any:
        try:
            self._returned = call()
        except Exception as error:
            self.error = error
            raise
        return self._returned

    def undo(self) -> None:
        """Puts back what `repeat` will do again."""

    def stands_for(self, other: Run) -> bool:
        if self.operator != other.operator or len(self.arguments) != len(other.arguments):
            return False
        for at, pair in enumerate(zip(self.arguments, other.arguments, strict=True)):
            old, new = (list(map(self.as_array, unnested(argument))) for argument in pair)
            if len(old) != len(new) or not all(_are_alike(*x, at in self.written) for x in zip(old, new, strict=True)):
                return False
        return True

    def repeat(self, other: Run) -> Any:
        """Does to the arguments of the other run what was done to its own, and ends as it did."""
        targets = {}
        for at in self.written:
            for old, new in zip(unnested(self.arguments[at]), unnested(other.arguments[at]), strict=True):
                if hasattr(old, "copy_"):
                    targets[id(old)] = new.copy_(old)
        if self.error:
            raise self.error
        return map_leaves(self._returned, lambda leaf: targets.get(id(leaf), leaf))


def _are_alike(old: Any, new: Any, is_written: bool) -> bool:
    """Passes round differently. They differ by more where they have drawn other random numbers."""
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
        return type(old) is not np.ndarray and type(new) is not np.ndarray and bool(old == new or old != old)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if is_written or old.dtype.kind in "biu":
        return is_written or np.array_equal(old, new)
    wide, other = old.astype(np.float64), new.astype(np.float64)
    margin = np.abs(wide[np.isfinite(wide)]).max(initial=0) * _ROUNDING[old.itemsize]
    return np.allclose(wide, other, 0, margin, equal_nan=True)


class _Thread(threading.local):
    journal: Journal | None = None


_thread = _Thread()


class Journal:
    """It stands for the length of one call. One inside it, as of a split call's part, takes over the runs to come."""

    runs: Sequence[Run] = ()
    position = 0  # The present pass has got this far.
    is_last_pass = False

    def __enter__(self) -> Self:
        self._outer, _thread.journal = _thread.journal, self
        if self._outer and self._outer.is_last_pass:
            self.runs = self._outer.runs[self._outer.position :]
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.journal = outer = self._outer
        if outer and outer.is_last_pass:
            outer.runs, outer.position = self.runs[self.position :], 0
        for run in self.runs[: self.position]:
            run.error = None  # Its traceback holds the run.
        self.runs = ()


def current_journal() -> Journal | None:
    return _thread.journal


def start_pass() -> None:
    if (journal := _thread.journal) and journal.position and not journal.is_last_pass:
        for run in reversed(journal.runs[: journal.position]):
            run.undo()
        journal.position = 0


def once(run: Run, call: Callable[[], Any]) -> Any:
    """Returns what `call` does, which is not called if an earlier pass has made this run."""
    if (journal := _thread.journal) is None:
        return call()
    runs = journal.runs = journal.runs if isinstance(journal.runs, list) else []
    _thread.journal = None  # What the operator itself calls is part of its run.
    try:
        found = next((at for at in range(journal.position, len(runs)) if runs[at].stands_for(run)), None)
        if found is None and journal.is_last_pass:
            return call()
        runs.insert(journal.position, earlier := run if found is None else runs.pop(found))
        journal.position += 1
        return run.make(call) if found is None else earlier.repeat(run)
    finally:
        _thread.journal = journal
