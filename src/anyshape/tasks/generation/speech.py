"""The prompt and the result of a speech model, whose first tokens name the language and the task."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.tasks.generation.description import Speech
from anyshape.tasks.generation.options import Options
from anyshape.tensor import Array


def _token_for(what: str, name: str, tokens: Mapping[str, int]) -> int:
    if name.lower() not in tokens:
        known = f"choose among {reprlib.repr(list(tokens))}" if tokens else f"leave out {what}="
        raise ArgumentError(f"the model has no {what} {name!r}", fix=known)
    return tokens[name.lower()]


def speech_prompt(speech: Speech, options: Options, start: Array, detect: Callable[[Sequence[int]], Array]) -> Array:
    """`start` is a column of start tokens. `detect` gives the likeliest of some tokens to follow it in each row."""
    language, task, rows = options.language, options.task, len(start)
    columns: list[Array | list[int] | int | None] = list(speech.forced) if language is None and task is None else []
    if language is not None:
        names = [language] * rows if isinstance(language, str) else language
        if len(names) != rows:
            raise ArgumentError(f"language must be one name, or one for each of the {rows} rows, not {len(names)}")
        columns = [[_token_for("language", name, speech.languages) for name in names]]
        task = task or ("transcribe" if speech.tasks else None)
    tasks = [] if task is None else [_token_for("task", task, speech.tasks)]
    if speech.languages and (not columns or columns[0] is None):
        columns[:1] = [detect(sorted(set(speech.languages.values())))]
    columns += tasks
    if not (columns and isinstance(columns[-1], int) and columns[-1] == speech.no_timestamps):
        columns.append(speech.no_timestamps)
    given = (np.broadcast_to(np.asarray(x, np.int64), rows) for x in columns if x is not None)
    return np.stack([start[:, 0], *given], 1)


def transcripts(new: Array, options: Options) -> Array:
    """Returns each row's tokens before its end token, padded on the right to the longest."""
    has_ended = np.isin(new, options.eos_token_id).cumsum(1) > 0
    return np.where(has_ended, options.filler or 0, new)[:, : (~has_ended).sum(1).max()]
