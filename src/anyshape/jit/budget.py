"""Limits on a function's traces and programs, so that compiling never costs more than it can gain."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sized

from anyshape.jit.history import VariantStats

_PROGRAMS_PER_KIND, _MOST_PROGRAMS = 8, 64
_TRACES_PER_PROGRAM = 4
_MOST_SINGLE_USES = 6
_FIRST_PAUSE = 64  # Tracing is tried again after this many calls, and then after four times as many.
_MISSES_TO_JUDGE, _NOTABLE_SECONDS = 16, 1e-3


class Budget:
    """By default each kind of call has its own limits, so a rare kind cannot use up those of the usual one."""

    def __init__(self, max_programs: int | None, programs: Sized) -> None:
        self._max_programs, self._programs = max_programs, programs
        self._numbers: dict[Hashable, set[int]] = defaultdict(set)  # Each kind of call has these programs.
        self._spent: Counter[Hashable] = Counter()  # These traces were made and could not be kept.
        self._cause: str | None = None
        self._suspects: deque[VariantStats | None] = deque(maxlen=_MOST_SINGLE_USES)
        self._paused_calls, self._pause = 0, _FIRST_PAUSE
        self._wasted: Counter[Hashable] = Counter()
        self._wasted_seconds: dict[Hashable, float] = defaultdict(float)

    @property
    def is_chosen(self) -> bool:
        return self._max_programs is not None

    def spend(self, key: Hashable, traces: int = 1, cause: str | None = None) -> None:
        self._spent[key] += traces
        self._cause = cause or self._cause

    def forget(self, key: Hashable, traces: int) -> None:
        """No call of this kind can come again. What it has spent, and these traces, still count toward the total."""
        self._spent[None] += self._spent.pop(key, 0) + traces
        self._numbers[None] |= self._numbers.pop(key, set())
        self._wasted.pop(key, None)
        self._wasted_seconds.pop(key, None)

    def note_program(self, key: Hashable, number: int) -> None:
        self._numbers[key].add(number)

    def note_suspect(self, stats: VariantStats | None) -> None:
        """Notes a trace whose cause may well come again at the next call. None stands for one that was abandoned."""
        self._suspects.append(stats)

    def forget_last_failure(self) -> None:
        if self._suspects and self._suspects[-1] is None:
            self._suspects.pop()

    def refuses_trace(self, key: Hashable, variants: Mapping[Hashable, Sized], why: object) -> str | None:
        made = self._spent.total() + sum(map(len, variants.values()))
        limits = [(made, self._max_programs or _MOST_PROGRAMS)]
        limits += [] if self.is_chosen else [(self._spent[key] + len(variants.get(key, ())), _PROGRAMS_PER_KIND)]
        for count, programs in limits:
            if count >= _TRACES_PER_PROGRAM * programs:
                return f"it has been traced {_TRACES_PER_PROGRAM * programs} times, and {self._cause or why}"
        return None

    def pauses_tracing(self, why: object) -> str | None:
        """Says why this call must not be traced, if each of the last few traces has served only its own."""
        if len(self._suspects) < _MOST_SINGLE_USES or any(stats and stats.calls > 1 for stats in self._suspects):
            return None
        self._paused_calls += 1
        if self._paused_calls <= self._pause:
            return f"it would be traced again at every call, since {why}"
        self._paused_calls, self._pause = 0, self._pause * 4
        return None

    def refuses_program(self, key: Hashable, why: object) -> str | None:
        if (most := self._max_programs) is not None:
            is_full = len(self._programs) >= most
            return f"it has {most} program{'s' * (most > 1)}, which is max_programs, and {why}" if is_full else None
        if len(self._numbers.get(key, ())) >= _PROGRAMS_PER_KIND:
            return f"it has {_PROGRAMS_PER_KIND} programs for such arguments, which is max_programs, and {why}"
        is_full = len(set().union(*self._numbers.values())) >= _MOST_PROGRAMS
        return f"it has {_MOST_PROGRAMS} programs, which is max_programs, and {why}" if is_full else None

    def is_wasteful(self, key: Hashable, wasted: float, served: float, calls: int) -> bool:
        """Notes a call that ran the wrong branches first. Tells whether those cost over half as much as all calls."""
        self._wasted[key] += 1
        self._wasted_seconds[key] += wasted
        per_call = self._wasted_seconds[key] / max(calls, 1)
        return self._wasted[key] >= _MISSES_TO_JUDGE and per_call > max(served / 2, _NOTABLE_SECONDS)
