"""Traces every path through a model that generation can take.

It rehearses generations of many lengths on shapes alone, and traces each call that no trace so far would serve. The
lengths include those at which a guard or a number in the cache, such as a sliding window's, may change the path.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from anyshape.call.arguments import Arguments
from anyshape.call.mutations import committer
from anyshape.call.tree import Leaf, Values
from anyshape.capture.examples import Example
from anyshape.capture.outcomes import Captured
from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.interop.generation.calls import ModelCalls
from anyshape.frontends.torch.tensors import tensor_of
from anyshape.graph.dim_orders import inverse
from anyshape.jit import compile
from anyshape.saved.coverage import constants_in, sizes_if_served
from anyshape.saved.save import Saver, trace_for_file
from anyshape.shapes import evaluate
from anyshape.tasks.generation.decoding import positions_of
from anyshape.tasks.generation.description import ENCODE, EXTEND, PADDED, PROMPT, STEP
from anyshape.tasks.generation.rules import best_among

_MOST_TRACES = 6  # For one function.
_SHORT_LENGTHS = 5, 1, 2, 3, 4, 7, 8, 9, 16, 17, 33
_LONG_LENGTHS = 67, 131, 197, 263, 331, 389, 521, 1031, 2053, 4099, 8209  # These find loops over chunks of tokens.
_LONGEST_REHEARSAL = 1 << 17
_LONGEST_REAL_RUN = 64


class TooManyPaths(UnsupportedError):
    """The model's Python takes another path at nearly every length."""


class Function:
    """One function of the file, and its traces so far."""

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._name, self._function = name, function
        self._compiled = compile(function, **options)
        with self._compiled.paused() as (_, recorder, _):
            self._recorder = recorder
        self.traces: list[Captured] = []

    def rehearse(self, args: Sequence[Any], cache: Any = None, is_short: bool = True) -> list[torch.Tensor]:
        """Traces the call if it must, and leaves the cache with the shapes that it would. Returns blank outputs."""
        arguments = Arguments(tuple(args), {}, () if cache is None else {type(cache)})
        example = Example.of(arguments)
        served = ((trace, sizes_if_served(trace, example)) for trace in self.traces)
        captured, sizes = next((pair for pair in served if pair[1] is not None), (None, None))
        if captured is None:
            if len(self.traces) == _MOST_TRACES:
                raise TooManyPaths(f"its code takes another path for nearly every length, in the {self._name}")
            self.traces.append(captured := trace_for_file(arguments, self._recorder))
            sizes = sizes_if_served(captured, example)
        assert sizes is not None
        if captured.is_speculated and is_short:  # Its next trace may ask what the cache holds.
            return [self._function(*args)]
        outputs, signature = _blank_outputs(captured, sizes), captured.signature
        values = Values(arguments.tensors, outputs, lambda: sizes, arguments.objects, built={})
        for mutation in (x for x in signature.mutations if x.target.kind == "object"):
            committer(signature, mutation, (), ())(values)
        return outputs

    def landmarks(self) -> set[int]:
        guards = (
            x for one in self.traces for x in one.signature.checks if x.condition not in one.signature.graph.facts
        )
        return {number for guard in guards for number in constants_in(guard)}

    def add_to(self, saver: Saver) -> str:
        if not self._name.startswith(PROMPT):  # No generation begins with the others.
            self._recorder.first_stateful = None
        return saver.add_traces(self._compiled, self._recorder, _without_unread_writes(self.traces))


def _without_unread_writes(traces: Sequence[Captured]) -> list[Captured]:
    """A buffer that each call overwrites before it reads it, such as rotary frequencies, holds no state."""
    read = set()
    for captured in traces:
        counts, pairs = (
            captured.signature.graph.read_counts(),
            zip(captured.signature.graph.weights, captured.weights, strict=True),
        )
        read |= {id(weight.tensor) for value, weight in pairs if value in counts}

    def without(captured: Captured) -> Captured:
        signature, copies = captured.signature, captured.signature.of_kind("copy")
        kept = [x for x in copies if x.target.kind != "weight" or id(captured.weights[x.target.which].tensor) in read]
        first = len(signature.graph.outputs) - len(copies)  # The written values are the last outputs.
        outputs = [*signature.graph.outputs[:first], *(signature.graph.outputs[first + copies.index(x)] for x in kept)]
        changes = [x._replace(source=Leaf("output", at)) for at, x in enumerate(kept, first)]
        graph, rebinds = replace(signature.graph, outputs=outputs), signature.of_kind("rebind")
        return replace(captured, signature=replace(signature, graph=graph, mutations=changes + rebinds))

    return list(map(without, traces))


def _blank_outputs(captured: Captured, sizes: Mapping[Any, int]) -> list[torch.Tensor]:
    """Their memory is never touched, so a long cache costs nothing."""
    signature, outputs = captured.signature, []
    for at, value in enumerate(signature.graph.outputs):
        order = signature.orders and signature.orders.stored.get(at)
        shape = [evaluate(value.sizes[axis], sizes) for axis in (inverse(order) if order else range(len(value.sizes)))]
        outputs.append(tensor_of(np.zeros(shape, value.dtype.numpy)))
    return outputs


class Paths:
    """The functions for batches that are padded, or for those that are not."""

    def __init__(
        self, calls: ModelCalls, vocabulary: int, context: int | None, is_padded: bool, options: Mapping[str, Any]
    ) -> None:
        self._calls, self._vocabulary, self._is_padded, self._options = calls, vocabulary, is_padded, options
        self._longest = min(context or _LONGEST_REHEARSAL, _LONGEST_REHEARSAL)
        self.functions: dict[str, Function] = {}
        self._sources: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}  # The key is the number of rows.
        self._known_lengths: list[int] = []
        self._turn = 0

    def trace_encoder(self, make_source: Callable[[int, int], torch.Tensor], lengths: Sequence[int]) -> None:
        """Also keeps some results for the decoder's rehearsals, each with another length."""
        encode = self._function(ENCODE)
        for rows, length in zip((2, 1, 3), lengths, strict=True):
            length = max(length, 1 + self._is_padded)
            source, mask = make_source(rows, length), self._mask(rows, length)
            encode.rehearse((source, mask))
            self._sources[rows] = self._calls.encode(source, mask), mask
        for length in self._lengths(self._is_padded) if len(set(lengths)) > 1 else ():
            encode.rehearse((make_source(2, length), self._mask(2, length)), is_short=length <= _LONGEST_REAL_RUN)

    def trace_steps(self) -> None:
        has_padding, done = self._is_padded and not self._calls.is_paired, self._known_lengths
        while lengths := [n for n in self._lengths(has_padding) if n not in done]:
            done += lengths
            for length in lengths:
                for rows in (2, 1, 3) if length <= _SHORT_LENGTHS[0] else (2,):
                    self._generate(rows, [length, 1, 1])

    def trace_token_by_token(self) -> None:
        for rows in 2, 1, 3:
            self._generate(rows, [1] * (_LONGEST_REAL_RUN if rows == 2 else 3))

    def trace_extending(self) -> None:
        try:
            for length in self._known_lengths:
                self._generate(2, [length, 3, 1])
                self._generate(1, [length, 2])
                self._generate(3, [2, 1, max(length, 2)])
        except BaseException:
            self.functions.pop(EXTEND + PADDED * self._is_padded, None)
            raise

    def _lengths(self, has_padding: bool) -> list[int]:
        numbers = set(Arguments((cache := self._calls.new_cache(),), {}, {type(cache)}).numbers)
        landmarks = sorted(numbers.union(*(function.landmarks() for function in self.functions.values())))
        near = (number + step for number in landmarks for step in (-2, -1, 0, 1, 2))
        lengths = dict.fromkeys([*_SHORT_LENGTHS, *(min(n, self._longest) for n in _LONG_LENGTHS), *near])
        return [length for length in lengths if has_padding < length <= self._longest]

    def _function(self, kind: str) -> Function:
        if (name := kind + PADDED * self._is_padded) not in self.functions:
            function = self._calls.encode if kind == ENCODE else self._calls.feeding(kind == STEP)
            self.functions[name] = Function(name, function, self._options)
        return self.functions[name]

    def _mask(self, rows: int, length: int) -> torch.Tensor | None:
        if not self._is_padded:
            return None
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, -1 if self._calls.is_paired else 0] = 0
        return mask

    def _generate(self, rows: int, counts: Sequence[int]) -> None:
        """Rehearses a prompt, and then calls that feed these numbers of tokens."""
        cache, end = self._calls.new_cache(), 0
        for count in counts:
            start, end = end, end + count
            if end > self._longest:
                return
            kind = PROMPT if not start else STEP if count == 1 else EXTEND
            encoded, mask = self._sources[rows] if self._calls.is_paired else (None, self._mask(rows, end))
            own = np.ones((rows, end), np.int64) if mask is None or self._calls.is_paired else mask.numpy()
            new = start if kind == STEP else slice(start, end)
            tokens, positions = (tensor_of(x[:, new].copy()) for x in (own, positions_of(own)))
            args = cache, tokens, positions, mask, encoded, *self._choice(rows, end)
            self._function(kind).rehearse(args, cache, end <= _LONGEST_REAL_RUN)

    def _choice(self, rows: int, length: int) -> list[Any]:
        """Returns inputs for the sampler, for each of its ways in turn."""
        greedy, self._turn = best_among(None, rows, self._vocabulary), self._turn + 1
        seen, steps = np.zeros((rows, length), np.int64), np.ones(3, np.float32)
        top = greedy._replace(seen=seen, steps=steps, top_k=2, candidates=self._vocabulary, top_rows=rows)
        choice = (greedy, top, greedy._replace(whole_rows=rows))[self._turn % 3]
        return [tensor_of(x) if isinstance(x, np.ndarray) else x for x in choice]
